# Lookahead around RAdam, with gradient centralisation.
name: ranger
_target_: taskzoo.core.optimizers.Ranger
lr: 1.0e-3
betas: [0.95, 0.999]
eps: 1.0e-5
weight_decay: 0.0
k: 6
alpha: 0.5
