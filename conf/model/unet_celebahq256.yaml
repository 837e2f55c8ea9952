# @task diffusion
# DDPM's UNet for 256 px images, of 113.7 M parameters.
defaults: [unet]

widths: [128, 128, 256, 256, 512, 512]
attention_levels: [4]
