# @package _global_
defaults:
  - override /task: sr
  - override /model: subpixel
  - override /scheduler: inverse_root
  - override /callbacks: [sample_counter, best_ssim]
  - override /logger: [csv, jsonl]

task:
  ema_decay: 0.9
  losses:
    edges: { _target_: lab_model.edge_loss, weight: 0.1 }

optimizer:
  lr: 3.0e-3

parameters:
  no_decay: auto
  groups:
    head: { match: ["head.*"], lr_factor: 0.5 }

data:
  patch_size: 16
  batch_size: 8
  global_batch_size: 8

trainer:
  max_steps: 300
  val_check_interval: 100
