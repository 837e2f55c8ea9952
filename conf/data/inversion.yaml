name: inversion
_target_: taskzoo.datamodules.inversion.InversionData
image_size: ${task.image_size}
car_crop: ${task.car_crop}
flip: false # mirror half of the training images; wrong for text, digits and one-sided organs
generator_file: ${task.generator}
generated_samples: 50000 # per epoch, drawn from the generator when there is no data.root; 0 forbids it
normalise: auto # auto, range or percentile
group_by: auto # what stays in one split: auto, file, sequence or folder
