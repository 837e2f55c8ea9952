# @package _global_
# The model serves several animals only. The length is here, and not in the experiment, so that presets shorten it.
task:
  animals: auto

trainer:
  max_epochs: null
  max_steps: 6000
  val_check_interval: 500
