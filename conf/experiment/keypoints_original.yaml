# @package _global_
# The recipe of the Unity project's script: RAdam, a plateau schedule and synchronised BatchNorm.
defaults:
  - override /task: keypoints
  - override /optimizer: radam
  - override /scheduler: plateau

model:
  init_std: 0.001
  init_confidence: 0.5

task:
  losses: { clamp: 1.0, sum: 0.0 }
  log_lengths: true
  ema_decay: null

optimizer:
  lr: 1.0e-3

scheduler:
  warmup: 0
  monitor: loss
  gamma: 0.2
  patience: 20
  threshold: 1.0e-4

seed: 42

data:
  crop_size: 640
  train_size: 608
  flip: false
  batch_size: 6
  val_batch_size: 16

checkpoint:
  keep_every: 10ep

trainer:
  max_epochs: 300
  val_check_interval: 1ep
  sync_batchnorm: true
