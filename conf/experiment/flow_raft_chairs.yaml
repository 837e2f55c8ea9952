# @package _global_
# RAFT's first stage, on FlyingChairs.
defaults:
  - override /task: flow

data:
  crop_size: [368, 496]
  zoom: [-0.1, 1.0]
  eraser: 0.5
  batch_size: 5
  global_batch_size: 10

trainer:
  max_steps: 100000
