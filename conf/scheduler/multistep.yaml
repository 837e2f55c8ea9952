# The rate falls by a factor at each milestone.
defaults: [constant]

name: multistep
_target_: taskzoo.core.schedules.MultiStepDecay
milestones: ["50%", "80%", "90%", "95%"]
gamma: 0.5
