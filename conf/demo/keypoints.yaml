# @package _global_
model:
  widths: [32, 64, 128]
  stage_modules: [1, 1]
  branch_blocks: 1
  stem_width: 8
  stem_blocks: 1
  head_width: 16
  head_blocks: 0

task:
  targets: { dot_sd: 1.5, curve_sd: 1.0 }

optimizer:
  lr: 1.0e-2

scheduler:
  warmup: 30

data:
  crop_size: 96
  augmentation: { shift: 0.1, scale: 0.2, aspect: 0.1, rotation: 15.0, shear: 5.0, gamma: 0.4 }
  batch_size: 8
  global_batch_size: 8
  val_batch_size: 16

trainer:
  max_epochs: null
  max_steps: 800
  val_check_interval: 200
