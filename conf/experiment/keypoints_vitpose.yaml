# @package _global_
# Fine-tunes published ViTPose weights on boxes, with the optimizer and targets of ViTPose-B (Xu et al., 2022).
defaults:
  - override /task: keypoints
  - override /model: vitpose
  - override /optimizer: adamw
  - override /scheduler: cosine

needs_weights: a published ViTPose

model:
  drop_path: 0.3

task:
  targets: { dot_sd: 2.0 }

optimizer:
  lr: 5.0e-4
  weight_decay: 0.1

scheduler:
  warmup: 10%

parameters:
  no_decay: ["*bias", "*norm*", "*position_embeddings"]
  layer_decay: 0.75

data:
  crop_size: [256, 192]
  batch_size: 16
  augmentation: { shift: 0.1, scale: 0.5, aspect: 0.0, rotation: 80.0, shear: 0.0, gamma: 0.3 }

trainer:
  max_epochs: 210
  gradient_clip_val: 1.0
