# @package _global_
# Rectified flow on CIFAR-10 (Liu et al. 2022), with the depth and widths of their DDPM++ and our blocks.
# They sample with an adaptive solver, for which 50 steps of Heun's method stand in.
defaults:
  - override /task: diffusion

model:
  depth: 4
  heads: 1
  dropout: 0.15

task:
  process: flow
  noise_draw: uniform
  channels: 3
  sampler: heun
  sampling_steps: 50
  clip: false
  ema_decay: 0.999999

data:
  flip: true

trainer:
  max_steps: 1300000
