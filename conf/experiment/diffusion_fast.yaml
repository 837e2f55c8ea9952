# @package _global_
# The default recipe with Muon and weight decay, and three quarters as long.
# Tuned on the demo, and not tried at full size.
defaults:
  - override /task: diffusion
  - override /optimizer: muon

optimizer:
  weight_decay: 0.1

trainer:
  max_steps: 600000
