# @package _global_
precision: 32 # on a CPU, bfloat16 slows so small a network

model:
  width: 32
  dilations: [1, 2, 4, 1]

task:
  train_iterations: 4

optimizer:
  lr: 2.5e-3

data:
  crop_size: 64
  batch_size: 8
  global_batch_size: 8

trainer:
  max_steps: 2000
  val_check_interval: 500
