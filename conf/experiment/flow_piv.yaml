# @package _global_
# PIVNet for particle image velocimetry, on pairs that it draws unless `data.root` is given.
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
