# @package _global_
precision: 32 # on a CPU, bfloat16 slows some of spandrel's networks several times over

optimizer:
  lr: 2.0e-4

data:
  patch_size: 32
  batch_size: 2
  global_batch_size: 2

trainer:
  max_steps: 300
  val_check_interval: 100
