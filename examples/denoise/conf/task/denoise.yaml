# @package _global_
task:
  name: denoise
  _target_: denoise_task.Denoise

model:
  name: denoiser
  _target_: denoise_task.Denoiser
  width: 16

data:
  name: denoise
  _target_: denoise_data.DenoiseData
  noise: 0.1
  crop_size: 32

optimizer:
  lr: 1.0e-2

trainer:
  max_steps: 200
  val_check_interval: 100
