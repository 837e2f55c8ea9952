# @package _global_
model:
  encoder_widths: [4, 4, 4, 4]
  context_norm: batch
  feature_width: 8
  context_width: 4
  hidden_width: 4
  radius: 1
  correlation_widths: [4]
  flow_widths: [4, 4]
  motion_width: 8
  head_width: 4
  mask_width: 4
  matching_skip: false
  dropout: 0.1

task:
  iterations: 1
  train_iterations: 2

data:
  crop_size: 16

trainer:
  max_steps: 4
