# @package _global_
# StyleGAN2 from a folder of images, with the settings of NVIDIA's cfg=auto.
defaults:
  - override /model: stylegan2
  - override /data: gan
  - override /optimizer: adam
  - override /scheduler: constant

task:
  name: gan
  _target_: taskzoo.tasks.gan.GAN
  image_size: 256
  ema_decay: 0.9978 # a half-life of 10,000 images

  losses: { gan: 1.0, path_length: 2.0 }
  path_length_every: 4
  r1_every: 16
  r1_weight: auto
  mixing: 0.9
  augment: null
  deviation_group: 4
  discriminator_widths: null

  truncation: 1.0
  interpolation_steps: 1

  metrics: []
  metric_samples: 2000
  inception_file: null
  dinov2_root: null

rate_at_size: # where it is not 2.5e-3
  px1024: 2.0e-3
  px2048: ${rate_at_size.px1024}
  px4096: ${rate_at_size.px1024}

optimizer:
  lr: ${oc.select:rate_at_size.px${task.image_size},2.5e-3}
  betas: [0.0, 0.99]

data:
  batch_size: 16
  global_batch_size: 32
  val_batch_size: 16
  val_fraction: 0.05

trainer:
  max_steps: 160000 # five million images
  val_check_interval: 2500
