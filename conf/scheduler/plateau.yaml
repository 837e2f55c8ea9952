# The rate falls by a factor when validation stops improving.
defaults: [constant]

name: plateau
_target_: taskzoo.core.schedules.Plateau
monitor: loss
mode: auto
gamma: 0.1
patience: 10
threshold: 1.0e-4
cooldown: 0
min_factor: 0.0
