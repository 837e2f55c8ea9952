# DDP with the optimizer state divided among the ranks.
defaults: [auto]

name: ddp_sharded
