# @package _global_
# Restores grey images or stacks from pairs, by CARE's recipe.
defaults:
  - override /task: sr
  - override /model: restoration_unet
  - override /scheduler: cosine

task:
  scale: 1
  channels: 1

optimizer:
  lr: 4.0e-4

data:
  normalise: percentile
  demo_images: stacks
  global_batch_size: 16

trainer:
  max_steps: 40000
  val_check_interval: 1000
