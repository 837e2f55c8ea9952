# @package _global_
# @task flow
# SEA-RAFT's stage on FlyingChairs, without its authors' earlier one on TartanAir.
defaults:
  - flow_sea_raft
  - _self_

task:
  gamma: 0.8

optimizer:
  lr: 2.5e-4
  weight_decay: 1.0e-4

data:
  crop_size: [368, 496]
  zoom: [-0.1, 1.0]
  global_batch_size: 16

trainer:
  max_steps: 100000
