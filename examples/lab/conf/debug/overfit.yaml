# @package _global_
trainer:
  overfit_batches: 1
  max_steps: 20
