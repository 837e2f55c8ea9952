# @package _global_
# For 50 to 500 labelled frames of one animal or object each: a pretrained backbone and strong augmentation.
defaults:
  - override /task: keypoints
  - override /model: timm
  - override /optimizer: adamw
  - override /scheduler: onecycle

model:
  coarsest_stride: 16

task:
  framing: fit
  targets: { dot_sd: 1.25, curve_sd: 1.0 }
  losses: { clamp: null, kl: 1.0 }

optimizer:
  lr: 2.0e-3
  weight_decay: 0.05

scheduler:
  warmup: 0
  pct_start: 0.15

parameters:
  no_decay: auto

data:
  crop_size: 256
  batch_size: 8
  any_heading: auto
  augmentation:
    shift: 0.15
    scale: 0.25
    aspect: 0.1
    rotation: 20.0
    shear: 8.0
    gamma: 0.5
    contrast: 0.3
    noise: 0.03
    occlusion: 0.2

trainer:
  max_epochs: null
  max_steps: 3000
  val_check_interval: 200
