# The rate falls by a factor at even intervals.
defaults: [constant]

name: step
_target_: taskzoo.core.schedules.StepDecay
every: 10ep
gamma: 0.1
