# @task flow
# PWC-Net, of 9.4 M parameters.
name: pwcnet
_target_: taskzoo.models.pwcnet.PWCNet
channels: ${task.channels}
arithmetic: corrected
pyramid_widths: [16, 32, 64, 96, 128, 196]
estimator_widths: [128, 128, 96, 64, 32]
dilated_widths: [128, 128, 128, 96, 64, 32]
radius: 4
