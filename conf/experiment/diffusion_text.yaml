# @package _global_
# Text to image at 256 px: DiT-B/2 with Flan-T5, as a rectified flow in Stable Diffusion's latents.
# The cross-attention and guidance are PixArt's (Chen et al. 2023), and the length is ours.
defaults:
  - override /task: diffusion
  - override /model: dit

model:
  width: 768
  heads: 12

task:
  condition: text
  text_encoder: hf:google/flan-t5-base
  process: flow
  image_size: 256
  autoencoder: hf:stabilityai/sd-vae-ft-ema
  guidance: 4.5

optimizer:
  lr: 1.0e-4

scheduler:
  warmup: 1000

data:
  batch_size: 32
  global_batch_size: 256
  val_batch_size: 16
  val_fraction: 0.01

trainer:
  max_steps: 400000
  val_check_interval: 10000
