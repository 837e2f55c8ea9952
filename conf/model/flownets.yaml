# @task flow
# FlowNetS with BatchNorm, of 38.7 M parameters.
name: flownets
_target_: taskzoo.models.flownet.FlowNetS
channels: ${task.channels}
width: 64
