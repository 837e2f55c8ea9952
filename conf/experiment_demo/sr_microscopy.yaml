# @package _global_
model:
  widths: [16, 32]

optimizer:
  lr: 2.0e-3

data:
  patch_size: 64
  global_batch_size: 8

trainer:
  max_steps: 1500
  val_check_interval: 250
