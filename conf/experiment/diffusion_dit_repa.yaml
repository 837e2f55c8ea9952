# @package _global_
# SiT-XL/2 with representation alignment on ImageNet's classes at 256 px (REPA, Yu et al. 2025).
# The paper samples with a stochastic solver, for which the default sampler stands in.
defaults:
  - override /task: diffusion
  - override /model: dit

activation_checkpointing: true

model:
  width: 1152
  layers: 28
  heads: 16

task:
  process: flow
  noise_draw: uniform
  image_size: 256
  autoencoder: hf:stabilityai/sd-vae-ft-ema
  conditional: true
  losses:
    repa: 0.5
  repa_encoder: hf:facebook/dinov2-base
  guidance: 1.35
  sampling_steps: 50
  preview_count: 4

optimizer:
  lr: 1.0e-4

scheduler:
  warmup: 0

data:
  flip: true
  batch_size: 32
  global_batch_size: 256
  val_batch_size: 8
  val_fraction: 0.002

trainer:
  max_steps: 400000
  val_check_interval: 20000
