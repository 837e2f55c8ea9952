# @package _global_
# @task flow
# RAFT's last stage, on KITTI alone.
defaults:
  - flow_raft_sintel
  - _self_

needs_weights: the result of flow_raft_sintel

optimizer:
  lr: 1.0e-4

data:
  crop_size: [288, 960]
  zoom: [-0.2, 0.4]
  flip: false
  mix: null

trainer:
  max_steps: 50000
