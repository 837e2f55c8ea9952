# Adam, pulled back every k steps to alpha of the way it has come.
name: lookahead
_target_: taskzoo.core.optimizers.Lookahead
lr: 1.0e-3
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.0
k: 5
alpha: 0.5
