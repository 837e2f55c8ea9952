name: diffusion
_target_: taskzoo.datamodules.diffusion.DiffusionData
image_size: ${task.image_size}
channels: ${task.channels}
conditional: ${task.conditional}
classes: ${task.classes}
condition: ${task.condition}
prompts: ${task.prompts}
autoencoder: ${task.autoencoder}
mask_file: ${task.mask_file}
scale: ${task.scale}
condition_channels: ${task.condition_channels}
target_depth: ${task.target_depth}
flip: false # mirror half of the training images; wrong for text, digits and one-sided organs
captions: auto # for task.condition=text: a sidecar's suffix such as .txt, or a column of the metadata table
dataset: null # cifar10 or mnist, kept under data.root
download: false
normalise: auto # auto, range or percentile
group_by: auto # what stays in one split: auto, file, sequence or folder
# For task.condition=image
condition_root: null # the conditions, named like their targets in data.root
val_condition_root: null
format: auto # auto, photos or paired
degradation: bicubic # makes conditions where there are none: bicubic, mild, real, noise, jpeg, or a _target_
noise_sigma: 15.0 # in levels of 255
jpeg_quality: 40
damage: null # any of the ranges in sr.yaml
