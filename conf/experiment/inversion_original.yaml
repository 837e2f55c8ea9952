# @package _global_
# The original script's recipe for faces, with its faults mended; it needs task.arcface_file.
# The warm-up rises from a lower rate, codes start from the average, and the run ends
# at epoch 43, after which its rate would be 1e-7.
defaults:
  - override /task: inversion
  - override /model: style_encoder
  - override /optimizer: adam
  - override /scheduler: step

task:
  losses: { mse: 1.0, lpips: 0.8, id: 0.1 }
  init: normal

optimizer:
  lr: 1.0e-3
  betas: [0.95, 0.999]

scheduler:
  every: 10ep
  gamma: 0.1
  warmup: 3ep
  warmup_shape: cosine

data:
  flip: true
  batch_size: 5
  global_batch_size: null

trainer:
  max_steps: null
  max_epochs: 43
  val_check_interval: 1ep

checkpoint:
  keep_every: 10ep
