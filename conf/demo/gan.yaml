# @package _global_
# A 16 px generator of handwritten digits.
defaults:
  - override /scheduler: cosine

model:
  channel_base: 128
  channel_max: 32
  style_dim: 32

task:
  image_size: 16
  ema_decay: 0.99
  losses: { path_length: 0.0 }
  r1_weight: 1.0 # auto's is too weak for so few pixels
  r1_every: 4
  mixing: 0.0
  augment: []
  metric_samples: 512

optimizer:
  lr: 2.5e-2

data:
  batch_size: 32
  global_batch_size: 32
  val_batch_size: 64
  val_fraction: 0.1

trainer:
  max_steps: 3000
  val_check_interval: 500
