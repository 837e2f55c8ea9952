# @package _global_
# @task flow
# RAFT's second stage, on FlyingThings3D, from which on its authors add `model.freeze_batch_norm=true`.
defaults:
  - flow_raft_chairs
  - _self_

needs_weights: the result of flow_raft_chairs

optimizer:
  lr: 1.25e-4

data:
  crop_size: [400, 720]
  zoom: [-0.4, 0.8]
  batch_size: 3
  global_batch_size: 6
