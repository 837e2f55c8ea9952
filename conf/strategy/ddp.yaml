# DDP: every rank holds all weights and the whole optimizer state.
defaults: [auto]

name: ddp
