defaults: [auto]

name: deepspeed
stage: 2 # 1 shards the optimizer state, 2 the gradients too, 3 the weights too
