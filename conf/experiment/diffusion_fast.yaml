# @package _global_
# The default recipe with Muon and weight decay, three quarters as long, as tuned on the demo.
defaults:
  - override /task: diffusion
  - override /optimizer: muon

optimizer:
  weight_decay: 0.1

trainer:
  max_steps: 600000
