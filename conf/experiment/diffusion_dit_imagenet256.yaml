# @package _global_
# DiT-XL/2 on ImageNet's classes at 256 px, in Stable Diffusion's latents (Peebles and Xie 2023).
# Its learned variance is left out. With task.process=flow task.noise_draw=uniform it is SiT's recipe.
defaults:
  - override /task: diffusion
  - override /model: dit

activation_checkpointing: true

model:
  width: 1152
  layers: 28
  heads: 16

task:
  image_size: 256
  autoencoder: hf:stabilityai/sd-vae-ft-ema
  conditional: true
  guidance: 1.5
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
  max_steps: 7000000
  val_check_interval: 50000
  gradient_clip_val: null
