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
  generator_hash: null # recorded by a run; null accepts any generator
  image_size: 256
  face_pool: true
  car_crop: false
  losses: { mse: 1.0, lpips: 0.8, id: 0.0, moco: 0.0, w_norm: 0.0 }
  alexnet_file: null
  lpips_file: null
  arcface_file: null
  moco_file: null
  start_from_average: true
  init: none # none, normal, xavier, xavier_uniform, kaiming or orthogonal
  trunk_start: random # random, arcface or imagenet
  imagenet_file: null
  refine_steps: 0
  refine_lr: 0.02
  demo_generator: null

optimizer:
  lr: 1.0e-4

scheduler:
  warmup: 1000

data:
  batch_size: 4
  global_batch_size: 8
  val_batch_size: 4
  val_fraction: 0.05

trainer:
  max_steps: 300000
  val_check_interval: 5000
