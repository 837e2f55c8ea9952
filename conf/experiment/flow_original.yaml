# @package _global_
# WindFlow's recipe for RAFT on G5NR patches, with true northward labels.
defaults:
  - override /task: flow
  - override /optimizer: adamw
  - override /scheduler: onecycle_linear

model:
  centre_input: false

task:
  iterations: 12
  train_iterations: 24
  max_flow: 200.0

optimizer:
  lr: 1.0e-4
  weight_decay: 1.0e-4

data:
  crop_size: 512
  flip: true
  batch_size: 2
  global_batch_size: 4

trainer:
  max_steps: 500000
  val_check_interval: 5000
  gradient_clip_val: 1.0
