# @package _global_
# Optical flow with RAFT, by its authors' recipe for training from scratch.
defaults:
  - override /model: raft
  - override /data: flow
  - override /optimizer: adamw
  - override /scheduler: onecycle_linear

task:
  name: flow
  _target_: taskzoo.tasks.flow.OpticalFlow
  channels: null
  iterations: null
  train_iterations: null
  loss: auto
  gamma: 0.8
  max_flow: 400.0
  wind_conversion: spherical
  tile: 768
  tile_overlap: 128
  frame_scale: 1.0
  smoothness: 2.5
  smoothness_order: 1
  visibility: splat
  visibility_from: 0
  classical_method: dis
  confidence: []
  output_formats: []
  vector_step: 8
  outlier_threshold: 2.0
  min_correlation: 0.25

optimizer:
  lr: 4.0e-4
  weight_decay: 1.0e-4

data:
  batch_size: 4
  global_batch_size: 8

trainer:
  max_steps: 120000
  val_check_interval: 5000
  gradient_clip_val: 1.0
