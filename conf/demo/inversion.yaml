# @package _global_
# Inverts held-out digits with the 16 px generator that task=gan's demo trains.
model:
  widths: [16, 32, 48, 64]
  depths: [1, 1, 1, 1]
  input_size: 16

task:
  image_size: 16
  losses: { lpips: 0.0 }
  demo_generator: auto # with data.root, a tiny one is fitted to those images
  progressive_start: 200
  progressive_every: 50

optimizer:
  lr: 5.0e-3

scheduler:
  warmup: 1.5%

data:
  flip: false # also under a recipe that flips
  batch_size: 32
  global_batch_size: 32
  val_batch_size: 64
  val_fraction: 0.1

trainer:
  max_steps: 2000
  val_check_interval: 500
