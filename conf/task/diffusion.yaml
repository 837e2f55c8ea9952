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
  image_size: 32 # or [height, width]
  channels: null # 1 or 3; null is 1 if every image is grey
  config_file: null # a JSON file of the original script
  ema_decay: 0.9999

  process: ddpm # ddpm, edm or flow
  schedule: linear # for ddpm, like the next three: linear, scaled_linear, cosine, or a list of betas
  timesteps: 1000
  beta_range: null # the linear schedules' ends; null is [0.1, 20] / timesteps
  prediction: noise # noise, v or image
  noise_draw: auto # for edm and flow: [mean, deviation] of ln(sigma) in training; for flow also uniform
  sigma_data: null # for edm; null is 0.5 for pixels and 1 for latents
  min_snr: null # the cap of min-SNR weighting, such as 5

  autoencoder: null # a diffusers autoencoder, as a folder or hf:owner/name
  autoencoder_hash: null # recorded by the run

  conditional: false # one class per subfolder
  classes: null # read off the data
  condition: null # image follows pairs; text follows captions, and needs model=dit
  label_dropout: 0.1 # the share of samples that are trained without their condition

  scale: 1 # for an image, like the next three: a side over that of its condition
  condition_channels: null # 1 or 3; read off the data
  target_depth: null # uint8, uint16 or float32 if targets are not in their conditions' counts; read off the data
  samples_per_input: 4

  text_encoder: null # one of transformers, as a folder or hf:owner/name; null is hf:google-t5/t5-small
  text_encoder_hash: null # recorded by the run
  max_tokens: 120 # longer captions are cut
  prompts: [] # what predict and the previews draw

  losses:
    denoising: 1.0
    repa: null # aligns a DiT's tokens with DINOv2's; its authors use 0.5
  repa_encoder: null # a DINOv2, as a folder or hf:owner/name; null is hf:facebook/dinov2-small
  repa_block: null # null is a third of the way, and 8 at most

  sampler: dpmpp_2m # dpmpp_2m, euler, heun, ddim or ddpm
  sampling_steps: null # null is 20, 50, 18, 50 and timesteps for those five
  spacing: auto # for the ddpm process: uniform, quadratic or karras; auto suits the sampler
  shift: 1.0 # for flow: above 1, more of the steps are at high noise
  eta: 0.0 # for ddim
  variance: small # for ddpm: small or large
  clip: true # keep each estimate of the image within -1..1
  guidance: 1.0 # above 1, samples follow their class or prompt more closely
  class_name: null # the class to sample; null takes them in turn
  preview_count: 16

  strength: null # for predict with input=: the share of the steps to run; null is 0.6, or 1 with a mask
  mask_file: null # white where the input is repainted; or a folder with one mask for each input
  repaints: 5 # how often each step is taken with a mask

  metrics: [] # any of fid, kid and fd_dinov2
  metric_samples: null # images to generate for them; null is one for each real image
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
