# @package _global_
task:
  image_size: 8

optimizer:
  lr: 3.0e-3

data:
  global_batch_size: 32

trainer:
  max_steps: 800
