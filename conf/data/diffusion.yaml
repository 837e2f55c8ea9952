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
flip: false # mirror half of the training images; wrong for text, digits and one-sided organs
captions: auto # for task.condition=text: a sidecar's suffix such as .txt, or a column of the metadata table
dataset: null # cifar10 or mnist, kept under data.root
download: false
normalise: auto # auto, range or percentile
group_by: auto # what stays in one split: auto, file, sequence or folder
