# @package _global_
# WindFlow's recipe for FlowNetS on G5NR patches, with true northward labels.
defaults:
  - override /task: flow
  - override /model: flownets
  - override /optimizer: adam
  - override /scheduler: constant

optimizer:
  lr: 1.0e-4
  weight_decay: 1.0e-4

data:
  crop_size: 512
  flip: true
  batch_size: 4
  global_batch_size: 4

trainer:
  max_steps: 2000000
  val_check_interval: 5000
  gradient_clip_val: null
