# @package _global_
# The default recipe, with batches that a large transformer can hold.
data:
  batch_size: 4
  global_batch_size: 32
