name: gan
_target_: taskzoo.datamodules.gan.GANData
image_size: ${task.image_size}
kept_together: ${task.deviation_group}
interpolation_steps: ${task.interpolation_steps}
flip: false # mirror half of the training images; wrong for text, digits and one-sided organs
normalise: auto # auto, range or percentile
group_by: auto # what stays in one split: auto, file, sequence or folder
