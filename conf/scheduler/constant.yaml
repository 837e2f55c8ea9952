# The rate stays as it is, after any warm-up.
name: constant
_target_: taskzoo.core.schedules.Schedule
warmup: 0
warmup_shape: linear
warmup_start: 0.01
