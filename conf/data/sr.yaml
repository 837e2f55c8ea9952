name: sr
_target_: taskzoo.datamodules.sr.SuperResolutionData
scale: ${task.scale}
channels: ${task.channels}
patch_size: 64
augment: true
shuffle_colours: false
degradation: bicubic # bicubic, real, noise or jpeg
noise_sigma: 15.0 # in levels of 255
jpeg_quality: 40
sharpen: false
format: auto # auto, photos or paired
lr_root: null
val_lr_root: null
group_by: auto # what stays in one split: auto, file, sequence or folder
