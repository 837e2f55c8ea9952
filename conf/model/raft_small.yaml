# @task flow
# RAFT-small, of 1.0 M parameters.
defaults: [raft]

encoder_block: bottleneck
encoder_widths: [32, 32, 64, 96]
context_norm: none
feature_width: 128
context_width: 64
hidden_width: 96
radius: 3
correlation_widths: [96]
flow_widths: [64, 32]
motion_width: 82
gru_kernels: [[3, 3]]
head_width: 128
mask_width: null
