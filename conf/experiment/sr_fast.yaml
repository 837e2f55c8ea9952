# @package _global_
# The default recipe with Muon, and half as long. Tuned on the demo, and not tried at full size.
defaults:
  - override /task: sr
  - override /optimizer: muon

trainer:
  max_steps: 250000
