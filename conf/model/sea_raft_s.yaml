# @task flow
# SEA-RAFT S, of 8.9 M parameters.
name: sea_raft_s
_target_: taskzoo.models.sea_raft.SEARAFT
channels: ${task.channels}
encoder_depths: [2, 2, 2]
encoder_widths: [64, 64, 128, 256]
feature_width: 256
context_width: 128
hidden_width: 128
levels: 4
radius: 4
correlation_widths: [256, 192]
flow_widths: [128, 64]
motion_width: 128
refiners: 2
head_width: 256
mask_width: 256
pretrained: null
