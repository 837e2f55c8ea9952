# @task flow
# RAFT, of 5.3 M parameters.
name: raft
_target_: taskzoo.models.raft.RAFT
channels: ${task.channels}
centre_input: true
stride: 8
encoder_block: residual
encoder_widths: [64, 64, 96, 128]
context_norm: batch
feature_width: 256
context_width: 128
hidden_width: 128
levels: 4
radius: 4
correlation_widths: [256, 192]
flow_widths: [128, 64]
motion_width: 128
gru_kernels: [[1, 5], [5, 1]]
head_width: 256
mask_width: 256
matching_skip: false
dropout: 0.0
freeze_batch_norm: false
