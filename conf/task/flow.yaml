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
  channels: null # 1 or 3; null takes it from the weights, else from the data
  iterations: null # null: 12, or 4 for SEA-RAFT
  train_iterations: null # null: as many as iterations
  loss: auto # auto, l1, l2, charbonnier, rmsvd, mixture or unsupervised
  gamma: 0.8
  max_flow: 400.0
  wind_conversion: spherical # spherical or windflow
  tile: 768
  tile_overlap: 128
  frame_scale: 1.0
  smoothness: 2.5 # this and the next three are for loss=unsupervised
  smoothness_order: 1
  visibility: splat # splat, consistency or all
  visibility_from: 0
  classical_method: dis # the baseline: dis, or cross_correlation for PIV
  confidence: [] # for predict: occlusion, uncertainty
  output_formats: [] # for predict: any of flo, netcdf and openpiv. [] is flo, or all three with a scale or a mask
  vector_step: 8 # pixels between the vectors of netcdf and openpiv
  outlier_threshold: 2.0 # of the normalised median test; null tests nothing
  min_correlation: 0.25 # vectors are flagged where the frames match less well along them; null tests nothing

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
