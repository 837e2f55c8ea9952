# @task diffusion
# diffusers' UNet2DModel, for options that unet lacks; it needs the diffusers extra.
name: diffusers_unet
_target_: taskzoo.models.adapters.diffusers_unet.DiffusersUNet
channels: ${task.channels}
num_classes: 0
condition_channels: 0
widths: [128, 256, 256, 256]
depth: 2
attention_levels: [1]
head_width: null
groups: 32
dropout: 0.1
scale_shift: false
time_scale: 1.0
options: null
