# @package _global_
# Real-ESRGAN's first stage: x4 from blurred, noisy and compressed photos, on L1.
defaults:
  - override /task: sr
  - override /model: esrgan
  - override /scheduler: constant

task:
  scale: 4
  losses: { l1: 1.0, charbonnier: 0.0 }

optimizer:
  lr: 2.0e-4
  betas: [0.9, 0.99]

data:
  degradation: real
  sharpen: true
  batch_size: 12
  global_batch_size: 48

trainer:
  max_steps: 1000000
