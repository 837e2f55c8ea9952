# @package _global_
# Image to image: a UNet on 64 px crops, given the input as in SR3 and Palette, with rectified flow.
# The network has no attention but in its middle, since it runs on crops and tiles.
defaults:
  - override /task: diffusion

model:
  attention_levels: []

task:
  condition: image
  process: flow
  image_size: 64

optimizer:
  lr: 1.0e-4

data:
  batch_size: 32
  global_batch_size: 64

trainer:
  max_steps: 300000
