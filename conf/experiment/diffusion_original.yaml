# @package _global_
# DDPM on CIFAR-10, as andreasfloros/diffusion configures and samples it.
# That script leaves the batch and length to its flags, so those are DDPM's. Here the EMA warms up and is sampled.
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
