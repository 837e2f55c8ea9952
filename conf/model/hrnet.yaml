# @task keypoints
# The Unity project's HRNet, with 67 M parameters, for training from random weights on thousands of frames.
name: hrnet
_target_: taskzoo.models.hrnet.HRNet
keypoint_count: null
in_channels: 3
widths: [128, 256, 512, 1024]
stage_modules: [1, 4, 3]
branch_blocks: 4
stem_width: 64
stem_blocks: 4
head_width: 64
head_blocks: 4
init_std: 0.001
init_confidence: 0.02
