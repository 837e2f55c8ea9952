# Orthogonalised momentum for matrices and kernels; AdamW, with these betas and eps, for the rest.
name: muon
_target_: taskzoo.core.muon.Muon
lr: 1.0e-3
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.0
momentum: 0.9
scale: 0.6
iterations: 5
min_side: 16
