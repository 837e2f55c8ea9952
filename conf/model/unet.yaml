# @task diffusion
# DDPM's UNet for CIFAR-10, of 35.7 M parameters.
name: unet
_target_: taskzoo.models.unet.UNet
channels: ${task.channels}
num_classes: 0
condition_channels: 0
widths: [128, 256, 256, 256]
depth: 2
attention_levels: [1]
heads: 4
head_width: null
groups: 32
dropout: 0.1
scale_shift: false
norm_eps: 1.0e-5
sin_first: false
frequency_shift: 0.0
time_scale: 1.0
symmetric_padding: true
