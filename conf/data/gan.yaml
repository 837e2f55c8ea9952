name: gan
_target_: taskzoo.datamodules.gan.GANData
image_size: ${task.image_size}
kept_together: ${task.deviation_group}
interpolation_steps: ${task.interpolation_steps}
flip: false
normalise: auto
group_by: auto
