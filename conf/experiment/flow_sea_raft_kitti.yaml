# @package _global_
# @task flow
# SEA-RAFT's last stage for KITTI.
defaults:
  - flow_sea_raft_things
  - _self_

needs_weights: the result of flow_sea_raft_mix

optimizer:
  lr: 1.0e-4

data:
  zoom: [-0.2, 0.4]
  flip: false
  global_batch_size: 16

trainer:
  max_steps: 10000
