# @package _global_
# SEA-RAFT S on any data, by its recipe for FlyingThings3D.
defaults:
  - override /task: flow
  - override /model: sea_raft_s

task:
  loss: mixture
  gamma: 0.85

optimizer:
  lr: 4.0e-4
  weight_decay: 1.0e-5

data:
  zoom: [-0.4, 0.8]
  eraser: 0.5
  batch_size: 4
  global_batch_size: 32

trainer:
  max_steps: 120000
