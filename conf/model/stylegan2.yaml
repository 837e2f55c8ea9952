# @task gan
# StyleGAN2's generator, as wide as NVIDIA's cfg=auto makes it: 23 M parameters at 256 px.
name: stylegan2
_target_: taskzoo.models.stylegan2.StyleGAN2
image_size: ${task.image_size}
widths: null # the channels at sides 4, 8, 16 and so on; null is channel_base / side, up to channel_max
channel_base: null # null is 16384, or 32768 from 512 px on
channel_max: 512
style_dim: 512
mapping_depth: 2
conv_clamp: null
