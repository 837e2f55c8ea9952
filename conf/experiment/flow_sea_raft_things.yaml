# @package _global_
# @task flow
# SEA-RAFT's stage on FlyingThings3D.
defaults:
  - flow_sea_raft
  - _self_

needs_weights: the result of flow_sea_raft_chairs

data:
  crop_size: [432, 960]
