# @package _global_
# The default recipe with Muon and more weight decay, three fifths as long, and tuned only on the demo.
defaults:
  - override /task: flow
  - override /optimizer: muon

optimizer:
  weight_decay: 0.1
  momentum: 0.8
  min_side: 4

trainer:
  max_steps: 72000
