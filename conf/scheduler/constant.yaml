name: constant
_target_: taskzoo.core.schedules.Schedule
warmup: 0 # steps, or epochs as in 3ep
warmup_shape: linear # linear, cosine or constant
warmup_start: 0.01 # as a multiple of the rate
