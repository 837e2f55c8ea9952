# @task diffusion
# A UNet for 64 px images, of 153.3 M parameters.
defaults: [unet]

widths: [128, 128, 256, 256, 512, 512]
depth: 3
attention_levels: [2, 3]
dropout: 0.0
scale_shift: true
