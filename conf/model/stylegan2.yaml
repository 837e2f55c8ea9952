# @task gan
# StyleGAN2's generator, as wide as NVIDIA's cfg=auto makes it: 23 M parameters at 256 px.
name: stylegan2
_target_: taskzoo.models.stylegan2.StyleGAN2
image_size: ${task.image_size}
widths: null
channel_base: null
channel_max: 512
style_dim: 512
mapping_depth: 2
conv_clamp: null
