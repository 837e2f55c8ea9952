# @package _global_
# The default recipe with Muon and a linear schedule, and about a third as long.
# Tuned on the demo, and not tried at full size.
defaults:
  - override /task: inversion
  - override /optimizer: muon
  - override /scheduler: onecycle_linear

optimizer:
  scale: 0.3
  min_side: 2

trainer:
  max_steps: 105000
