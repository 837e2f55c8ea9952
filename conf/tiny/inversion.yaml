# @package _global_
# At 32 px there are styles for all three levels of the pyramid.
model:
  widths: [4, 4, 8, 8]
  input_size: 32

task:
  image_size: 32
  losses: { w_norm: 0.005 }
  demo_generator: { widths: [8, 8, 4, 4], style_dim: 8, steps: 2 }
  progressive_start: 1
  progressive_every: 1

scheduler:
  warmup: 0

data:
  flip: true
  batch_size: 8
  global_batch_size: 8
  val_batch_size: 16
  val_fraction: 0.004

trainer:
  max_steps: 4
