backend: wandb
_target_: taskzoo.engine.loggers.wandb.GuardedWandbLogger
project: taskzoo
entity: null
name: null # the run folder's name
group: null
tags: []
id: null # chosen at the start and kept, so that a resumed run continues
log_checkpoint: false # upload best.ckpt as an artifact at the end
