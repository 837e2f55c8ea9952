# @task flow
# For particle images: 0.7 M parameters.
name: pivnet
_target_: taskzoo.models.piv.PIVNet
channels: ${task.channels}
width: 96
dilations: [1, 2, 4, 8, 1, 2, 4, 1]
reach: 20 # the longest motion along each axis, in pixels
