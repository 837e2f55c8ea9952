# @task diffusion
# DDPM's CIFAR-10 UNet: 35.7 M parameters.
name: unet
_target_: taskzoo.models.unet.UNet
channels: ${task.channels}
num_classes: 0 # read off the data
condition_channels: 0 # likewise
widths: [128, 256, 256, 256] # one for each level; the resolution halves between them
depth: 2 # residual blocks per level
attention_levels: [1] # counted from 0; the middle always attends
heads: 4
head_width: null # if given, it replaces heads
groups: 32
dropout: 0.1
scale_shift: false
# The ways in which diffusers' networks differ. Importing one sets them.
norm_eps: 1.0e-5
sin_first: false
frequency_shift: 0.0
time_scale: 1.0
symmetric_padding: true
