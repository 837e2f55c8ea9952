backend: wandb
_target_: taskzoo.engine.loggers.wandb.GuardedWandbLogger
# A key that is null follows W&B's variable, such as WANDB_ENTITY, if that is set.
project: ${oc.env:WANDB_PROJECT,taskzoo}
entity: null
name: null # the run folder's name, where that may be sent
group: null
tags: []
id: null # chosen at the start and kept, so that a resumed run continues
send_data: auto # true also sends previews, file names and paths; auto is true only for the bundled data
log_checkpoint: false # upload best.ckpt as an artifact at the end
