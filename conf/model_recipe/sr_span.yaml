# @package _global_
# traiNNer-redux's recipe for SPAN.
task:
  losses: { l1: 0.0, charbonnier: 1.0 }

optimizer:
  lr: 5.0e-4
  betas: [0.9, 0.99]

scheduler:
  milestones: [20%, 40%, 60%, 80%]

data:
  global_batch_size: 16

trainer:
  max_steps: 1000000
