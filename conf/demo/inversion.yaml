# @package _global_
# Fits a tiny 16 px generator to the training digits, then inverts the held-out ones.
model:
  widths: [16, 32, 48, 64]
  depths: [1, 1, 1, 1]
  input_size: 16

task:
  image_size: 16
  losses: { lpips: 0.0 }
  demo_generator: { widths: [48, 32, 16], style_dim: 32, steps: 1000 }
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
