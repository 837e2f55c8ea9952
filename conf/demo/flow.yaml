# @package _global_
model:
  stride: 4
  encoder_widths: [8, 8, 16, 16]
  feature_width: 32
  context_width: 8
  hidden_width: 16
  levels: 2
  radius: 2
  correlation_widths: [32]
  flow_widths: [8, 8]
  motion_width: 16
  gru_kernels: [[3, 3]]
  head_width: 16
  mask_width: null
  matching_skip: true

task:
  iterations: 3
  tile: 256 # at stride 4, a tile's correlation is 16 times as large
  tile_overlap: 32

optimizer:
  lr: 6.0e-3

data:
  crop_size: 48
  batch_size: 8
  global_batch_size: 8
  val_batch_size: 8

trainer:
  max_steps: 1000
  val_check_interval: 250
