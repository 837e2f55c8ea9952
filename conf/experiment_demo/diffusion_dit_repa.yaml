# @package _global_
activation_checkpointing: false

model:
  width: 64
  layers: 4
  heads: 2

task:
  image_size: 8
  autoencoder: null
  repa_encoder: null
  guidance: 1.0
  sampling_steps: null
  preview_count: 40

optimizer:
  lr: 3.0e-3

scheduler:
  warmup: 3%

data:
  flip: false
  global_batch_size: 32
  val_batch_size: 256
  val_fraction: 0.1

trainer:
  max_steps: 1600
  val_check_interval: 400
