# @package _global_
# Adapts trained weights to a folder of a few hundred images.
# For LoRA, add parameters.lora_rank=8 optimizer.lr=1e-3.
defaults:
  - override /task: diffusion
  - override /scheduler: cosine

needs_weights: a trained diffusion model

task:
  ema_decay: 0.999

optimizer:
  lr: 5.0e-5

scheduler:
  warmup: 2%

data:
  batch_size: 16
  global_batch_size: 32

trainer:
  max_steps: 5000
  val_check_interval: 250
