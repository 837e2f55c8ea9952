# @package _global_
model:
  width: 64
  heads: 2

task:
  text_encoder: hf:google-t5/t5-small
  image_size: 8
  autoencoder: null
  guidance: 2.0

optimizer:
  lr: 3.0e-3

scheduler:
  warmup: 3%

data:
  global_batch_size: 32
  val_batch_size: 256
  val_fraction: 0.1

trainer:
  max_steps: 1600
  val_check_interval: 400
