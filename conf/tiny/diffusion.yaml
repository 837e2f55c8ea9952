# @package _global_
model:
  widths: [8, 8]
  attention_levels: [1]
  groups: 2
  dropout: 0.1
  width: 8
  layers: 2

task:
  sampling_steps: 3
  preview_count: 4

scheduler:
  warmup: 0

data:
  flip: true
  val_fraction: 0.01
  batch_size: 8
  global_batch_size: 8

trainer:
  max_steps: 4
