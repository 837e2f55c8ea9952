# @package _global_
# Image generation by denoising diffusion, with DDPM's CIFAR-10 network and recipe, but for its flips.
defaults:
  - override /model: unet
  - override /data: diffusion
  - override /optimizer: adam
  - override /scheduler: constant

task:
  name: diffusion
  _target_: taskzoo.tasks.diffusion.Diffusion
  image_size: 32
  channels: null
  config_file: null
  ema_decay: 0.9999

  process: ddpm
  schedule: linear
  timesteps: 1000
  beta_range: null
  prediction: noise
  noise_draw: auto
  sigma_data: null
  min_snr: null

  autoencoder: null
  autoencoder_hash: null

  conditional: false
  classes: null
  condition: null
  label_dropout: 0.1

  scale: 1
  condition_channels: null
  target_depth: null
  samples_per_input: 4

  text_encoder: null
  text_encoder_hash: null
  max_tokens: 120
  prompts: []

  losses:
    denoising: 1.0
    repa: null
  repa_encoder: null
  repa_block: null

  sampler: dpmpp_2m
  sampling_steps: null
  spacing: auto
  shift: 1.0
  eta: 0.0
  variance: small
  clip: true
  guidance: 1.0
  class_name: null
  preview_count: 16

  strength: null
  mask_file: null
  repaints: 5

  metrics: []
  metric_samples: null
  inception_file: null
  dinov2_root: null

optimizer:
  lr: 2.0e-4

scheduler:
  warmup: 5000

data:
  batch_size: 64
  global_batch_size: 128
  val_batch_size: 64

trainer:
  max_steps: 800000
  val_check_interval: 5000
  gradient_clip_val: 1.0
