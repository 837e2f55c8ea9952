# @package _global_
# @task flow
# SEA-RAFT's stage on the folders Sintel, KITTI, HD1K and FlyingThings3D under `data.root`.
defaults:
  - flow_sea_raft_things
  - _self_

needs_weights: the result of flow_sea_raft_things

data:
  zoom: [-0.2, 0.6]
  mix:
    Sintel: {weight: 20}
    KITTI: {weight: 80, zoom: [-0.3, 0.5]}
    HD1K: {weight: 30, zoom: [-0.5, 0.2]}
    FlyingThings3D: {weight: 1, sintel_pass: clean}

trainer:
  max_steps: 300000
