# @package _global_
# pSp's recipe for faces (Richardson et al., 2021), which needs task.arcface_file.
defaults:
  - override /task: inversion
  - override /model: style_encoder_irse50
  - override /optimizer: ranger
  - override /scheduler: constant

task:
  losses: { mse: 1.0, lpips: 0.8, id: 0.1 }
  trunk_start: arcface

optimizer:
  lr: 1.0e-4

scheduler:
  warmup: 0

data:
  flip: true
  batch_size: 4
  global_batch_size: 8

trainer:
  max_steps: 500000
