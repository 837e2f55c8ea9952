# @package _global_
# Adapts a trained upscaler to your photos and their damage, and shows what it gains.
defaults:
  - override /task: sr
  - override /scheduler: cosine

needs_weights: a trained upscaler, such as an ESRGAN, HAT or SwinIR file, or the best.ckpt that "taskzoo-train task=sr" leaves

task:
  losses: { l1: 0.0, charbonnier: 1.0 }
  show_start: true

optimizer:
  lr: 1.0e-4
  betas: [0.9, 0.99]

scheduler:
  warmup: 3%

data:
  degradation: mild
  shuffle_colours: true # a few photos would otherwise teach it their palette
  batch_size: 8
  global_batch_size: 16

trainer:
  max_steps: 10000
  val_check_interval: 500
