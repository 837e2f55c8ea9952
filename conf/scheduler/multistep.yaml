defaults: [constant]

name: multistep
_target_: taskzoo.core.schedules.MultiStepDecay
milestones: ["50%", "80%", "90%", "95%"] # or steps, or epochs as in 3ep
gamma: 0.5
