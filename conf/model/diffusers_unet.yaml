# @task diffusion
# diffusers' UNet2DModel, in the shape of DDPM's CIFAR-10 UNet. It needs the diffusers extra.
name: diffusers_unet
_target_: taskzoo.models.adapters.diffusers_unet.DiffusersUNet
channels: ${task.channels}
num_classes: 0 # read off the data
condition_channels: 0 # likewise
widths: [128, 256, 256, 256]
depth: 2
attention_levels: [1]
head_width: null # null is one head
groups: 32
dropout: 0.1
scale_shift: false
time_scale: 1.0
options: null # any other arguments of UNet2DModel, such as {act_fn: gelu}
