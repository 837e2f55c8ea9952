name: constant
_target_: taskzoo.core.schedules.Schedule
warmup: 0 # steps, epochs as in 3ep, or a share of the run as in 5%
warmup_shape: linear # linear, cosine or constant
warmup_start: 0.01 # as a multiple of the rate
