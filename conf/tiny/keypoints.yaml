# @package _global_
model:
  widths: [8, 16]
  stage_modules: [1]
  stem_width: 4
  head_width: 4
  head_blocks: 1

scheduler:
  warmup: 0

data:
  crop_size: 64
  demo_count: 24
  val_fraction: 0.21
  val_batch_size: 2

trainer:
  max_steps: 4
