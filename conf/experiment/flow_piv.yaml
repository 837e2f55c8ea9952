# @package _global_
# Particle image velocimetry. Without data.root, it trains on particle images that it draws.
defaults:
  - override /task: flow
  - override /model: pivnet
  - override /optimizer: muon

task:
  channels: 1
  iterations: 6
  gamma: 0.6
  tile: 768
  tile_overlap: 128
  classical_method: cross_correlation
  output_formats: [flo, netcdf, openpiv]

optimizer:
  lr: 1.0e-3
  weight_decay: 0.01
  min_side: 4

data:
  demo: true
  demo_images: particles
  crop_size: 128
  augment: false # zooming would resample the particles
  batch_size: 16
  global_batch_size: 32

trainer:
  max_steps: 50000
  val_check_interval: 2500
