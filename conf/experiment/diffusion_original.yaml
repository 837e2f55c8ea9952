# @package _global_
# The original script's CIFAR-10 configuration and sampler. It leaves the batch and length
# to its flags, so those are DDPM's. Unlike there, the EMA warms up and is what is sampled.
defaults:
  - override /task: diffusion

task:
  channels: 3
  sampler: ddpm

optimizer:
  lr: 1.0e-4

scheduler:
  warmup: 0

data:
  flip: true
