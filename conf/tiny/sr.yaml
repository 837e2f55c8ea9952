# @package _global_
model:
  width: 8
  depths: [2]
  window: 4
  drop_path: 0.1

task:
  discriminator_width: 2

data:
  patch_size: 8

trainer:
  max_steps: 4
