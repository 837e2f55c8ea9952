# @package _global_
# @task sr
# Real-ESRGAN's second, adversarial stage. It trades PSNR for sharpness, so LPIPS picks the best checkpoint.
defaults:
  - sr_real
  - _self_

needs_weights: the result of experiment=sr_real, or a Real-ESRGAN file

task:
  losses: { vgg19: 1.0, gan: 0.1 }
  metrics: [lpips]

optimizer:
  lr: 1.0e-4

checkpoint:
  monitor: lpips

trainer:
  max_steps: 400000
