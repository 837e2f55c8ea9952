# @package _global_
# @task flow
# SEA-RAFT's last stage for Spring, whose 1080p frames the network sees at half their size.
defaults:
  - flow_sea_raft
  - _self_

needs_weights: the result of flow_sea_raft_mix

task:
  frame_scale: 0.5

data:
  crop_size: [540, 960]
  zoom: [-1.0, -0.8]
