# @task flow
# MaskFlowNet, of 20.7 M parameters, or 10.5 M without its second stage.
name: maskflownet
_target_: taskzoo.models.maskflownet.MaskFlowNet
channels: ${task.channels}
arithmetic: corrected
second_stage: true
pyramid_widths: [16, 32, 64, 96, 128, 196]
estimator_widths: [128, 128, 96, 64, 32]
dilated_widths: [128, 128, 128, 96, 64, 32]
radius: 4
