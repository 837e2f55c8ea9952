# DeepSpeed's ZeRO, which can also shard gradients and weights. It needs the deepspeed extra.
defaults: [auto]

name: deepspeed
stage: 2
