# @task none
# What load_model makes of a StyleGAN2 file. No task trains it: inversion takes it as task.generator.
name: stylegan2
_target_: taskzoo.models.stylegan2.StyleGAN2
widths: [512, 512, 512, 512, 512, 256, 128, 64, 32]
style_dim: 512
mapping_depth: 8
conv_clamp: null
