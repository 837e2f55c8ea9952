# @package _global_
# @task flow
# RAFT's third stage, on the folders Sintel, KITTI, HD1K and FlyingThings3D under `data.root`.
defaults:
  - flow_raft_things
  - _self_

needs_weights: the result of flow_raft_things

task:
  gamma: 0.85

optimizer:
  weight_decay: 1.0e-5

data:
  crop_size: [368, 768]
  zoom: [-0.2, 0.6]
  mix:
    Sintel: {weight: 100}
    KITTI: {weight: 200, zoom: [-0.3, 0.5]}
    HD1K: {weight: 5, zoom: [-0.5, 0.2]}
    FlyingThings3D: {weight: 1, sintel_pass: clean}
