# @package _global_
# DDPM on ImageNet at 64 px without classes, as andreasfloros/diffusion configures it.
defaults:
  - override /task: diffusion
  - override /model: unet_imagenet64

task:
  image_size: 64
  channels: 3
  schedule: cosine
  sampler: ddpm

optimizer:
  lr: 1.0e-4

scheduler:
  warmup: 0

data:
  flip: true
  batch_size: 32
  val_fraction: 0.01

trainer:
  max_steps: 1500000
  val_check_interval: 10000
