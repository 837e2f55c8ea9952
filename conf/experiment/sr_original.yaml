# @package _global_
# The original script's fine-tuning recipe, with a peak learning rate of 2e-4 in place of its 0.01.
defaults:
  - override /task: sr
  - override /optimizer: adamw
  - override /scheduler: onecycle

needs_weights: 002_lightweightSR_DIV2K_s64w8_SwinIR-S_x2.pth

task:
  losses: { l1: 1.0, vgg: 1.0 }
  ema_decay: null

optimizer:
  lr: 2.0e-4
  betas: [0.9, 0.99]
  weight_decay: 1.0e-4

scheduler:
  pct_start: 0.9
  cycle_momentum: false

data:
  patch_size: 256
  batch_size: 2
  global_batch_size: 18

activation_checkpointing: true

trainer:
  max_steps: null
  max_epochs: 10
  val_check_interval: 1ep
  gradient_clip_val: 0.1
