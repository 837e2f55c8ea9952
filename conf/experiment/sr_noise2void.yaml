# @package _global_
# Denoises grey images or stacks without clean ones, by probabilistic Noise2Void.
defaults:
  - override /task: sr
  - override /model: restoration_unet
  - override /scheduler: cosine

task:
  _target_: taskzoo.tasks.sr.Noise2Void
  scale: 1
  channels: 1
  hide_every: 4

model:
  variance: true

optimizer:
  lr: 4.0e-4

scheduler:
  warmup: 3%

data:
  noisy: true
  normalise: percentile
  demo_images: stacks
  global_batch_size: 64

trainer:
  max_steps: 20000
  val_check_interval: 500
