# @package _global_
# Super-resolution with lightweight SwinIR, by its authors' recipe.
defaults:
  - override /model: swinir
  - override /data: sr
  - override /optimizer: adam
  - override /scheduler: multistep

task:
  name: sr
  _target_: taskzoo.tasks.sr.SuperResolution
  scale: 2
  channels: 3
  neighbours: 0
  losses:
    l1: 1.0
    charbonnier: 0.0
    mse: 0.0
    ms_ssim: 0.0
    colour: 0.0
    fft: 0.0
    ldl: 0.0
    vgg: 0.0
    vgg19: 0.0
    lpips: 0.0
    dists: 0.0
    gan: 0.0
  vgg_file: null
  vgg19_file: null
  discriminator_file: null
  discriminator_width: 64
  discriminator_lr: null
  metrics: []
  alexnet_file: null
  vgg16_file: null
  tile: 256
  tile_overlap: 32
  padding: model
  show_start: false
  ema_decay: 0.999

optimizer:
  lr: 2.0e-4

data:
  batch_size: 16
  global_batch_size: 64

trainer:
  max_steps: 500000
  val_check_interval: 5000
