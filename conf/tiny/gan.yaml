# @package _global_
model:
  channel_max: 8
  style_dim: 8

task:
  losses: { path_length: 2.0 }
  mixing: 0.9
  augment: null
  deviation_group: 2
  metric_samples: null

optimizer:
  lr: 5.0e-3

data:
  flip: true
  batch_size: 8
  global_batch_size: 8
  val_batch_size: 16
  val_fraction: 0.004

trainer:
  max_steps: 4
