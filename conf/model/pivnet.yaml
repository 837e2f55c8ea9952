# @task flow
# A network of 0.7 M parameters for particle images and other textures that move up to 20 px.
name: pivnet
_target_: taskzoo.models.piv.PIVNet
channels: ${task.channels}
width: 96
dilations: [1, 2, 4, 8, 1, 2, 4, 1]
reach: 20
