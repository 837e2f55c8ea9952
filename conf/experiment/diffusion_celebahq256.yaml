# @package _global_
# DDPM on CelebA-HQ at 256 px, as andreasfloros/diffusion configures it.
defaults:
  - override /task: diffusion
  - override /model: unet_celebahq256

task:
  image_size: 256
  channels: 3
  sampler: ddpm
  preview_count: 9

optimizer:
  lr: 2.0e-5

scheduler:
  warmup: 0

data:
  flip: true
  batch_size: 4
  global_batch_size: 64
  val_batch_size: 16
  val_fraction: 0.02

trainer:
  max_steps: 500000
