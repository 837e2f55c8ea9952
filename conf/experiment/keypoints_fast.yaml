# @package _global_
# The default recipe with Muon and half as many epochs, as tuned on the demo alone.
defaults:
  - override /task: keypoints
  - override /optimizer: muon

trainer:
  max_epochs: 150
