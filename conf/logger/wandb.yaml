# Weights & Biases, offline unless you are logged in.
backend: wandb
_target_: taskzoo.engine.loggers.wandb.GuardedWandbLogger
project: ${oc.env:WANDB_PROJECT,taskzoo}
entity: null
name: null
group: null
tags: []
id: null
send_data: auto
log_checkpoint: false
