# @package _global_
defaults:
  - override /scheduler: cosine

model:
  width: 32
  depths: [2, 2]
  heads: 2
  drop_path: 0.0
  bicubic_skip: true

task:
  discriminator_width: 8
  ema_decay: 0.99

optimizer:
  lr: 3.0e-3

scheduler:
  warmup: 3%

data:
  patch_size: 24
  batch_size: 8
  global_batch_size: 8

trainer:
  max_steps: 1750
  val_check_interval: 500
