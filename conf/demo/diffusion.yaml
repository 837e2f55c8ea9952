# @package _global_
defaults:
  - override /scheduler: cosine

model:
  widths: [32, 32]
  depth: 1
  attention_levels: []
  heads: 2
  groups: 8
  dropout: 0.0
  scale_shift: true
  # For model=dit. Each network takes the keys that it has.
  width: 64
  layers: 4

task:
  image_size: 8
  schedule: cosine
  prediction: v
  conditional: true
  preview_count: 40
  ema_decay: 0.99

optimizer:
  lr: 3.0e-3

scheduler:
  warmup: 3%

data:
  flip: false # also under a recipe that flips
  batch_size: 32
  global_batch_size: 32
  val_batch_size: 256

trainer:
  max_steps: 1600
  val_check_interval: 400
