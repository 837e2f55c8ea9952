# @package _global_
# GAN inversion: an IR-50 encoder into the frozen StyleGAN2 that task.generator names.
defaults:
  - override /model: style_encoder
  - override /data: inversion
  - override /optimizer: adam
  - override /scheduler: cosine

task:
  name: inversion
  _target_: taskzoo.tasks.inversion.Inversion
  generator: null
  generator_hash: null
  image_size: 256
  face_pool: true
  car_crop: false
  losses: { mse: 1.0, lpips: 0.8, id: 0.0, moco: 0.0, w_norm: 0.0, delta: auto, gan: auto }
  alexnet_file: null
  lpips_file: null
  arcface_file: null
  moco_file: null
  start_from_average: true
  init: none
  trunk_start: random
  imagenet_file: null
  refine_steps: 0
  refine_lr: 0.02
  demo_generator: null
  progressive_start: 20000
  progressive_every: 2000
  discriminator_lr: 2.0e-5
  r1_weight: 10.0
  tune_steps: 0
  tune_lr: 3.0e-4
  tune_until_lpips: 0.06
  tune_locality: 0.0
  edits: {}

optimizer:
  lr: 1.0e-4

scheduler:
  warmup: 1000

data:
  batch_size: 4
  global_batch_size: 8
  val_batch_size: 4
  val_fraction: 0.05
  tune_steps: ${task.tune_steps}
  edits: ${task.edits}

trainer:
  max_steps: 300000
  val_check_interval: 5000
