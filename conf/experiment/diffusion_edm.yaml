# @package _global_
# EDM's recipe for CIFAR-10, on 200 M images (Karras et al. 2022).
# The network has the size of their DDPM++, with our blocks. Plain flips stand in for their augmentation.
defaults:
  - override /task: diffusion

model:
  widths: [256, 256, 256]
  depth: 4
  heads: 1
  dropout: 0.13

task:
  process: edm
  channels: 3
  sampler: heun
  clip: false
  ema_decay: 0.99929 # a half-life of 500,000 images

optimizer:
  lr: 1.0e-3

scheduler:
  warmup: 19531 # 10 M images

data:
  flip: true
  batch_size: 64
  global_batch_size: 512

trainer:
  max_steps: 390625
  gradient_clip_val: null
