defaults: [constant]

name: plateau
_target_: taskzoo.core.schedules.Plateau
monitor: loss
mode: auto # auto, min or max
gamma: 0.1
patience: 10 # validations
threshold: 1.0e-4 # relative
cooldown: 0
min_factor: 0.0
