# @package _global_
# Finds several animals in a frame and follows them, with a centre network and a pose network that train together.
defaults:
  - override /task: keypoints
  - override /model: timm_animals
  - override /optimizer: adamw
  - override /scheduler: onecycle

model:
  head_width: null

task:
  animals: auto
  targets: { dot_sd: 1.25 }
  losses: { clamp: null, kl: 1.0 }

optimizer:
  lr: 2.0e-3
  weight_decay: 0.05

scheduler:
  warmup: 0
  pct_start: 0.1

parameters:
  no_decay: auto

data:
  crop_size: auto
  batch_size: 4
  global_batch_size: 4
  any_heading: true # a short clip may show one heading only, so the labels cannot tell
  augmentation:
    shift: 0.08
    scale: 0.25
    aspect: 0.1
    rotation: 20.0
    shear: 5.0
    gamma: 0.5
    contrast: 0.3
    noise: 0.02
    pasting: 0.4
