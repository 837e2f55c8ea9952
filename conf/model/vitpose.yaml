# @task keypoints
# ViTPose-B, with 90 M parameters, for fine-tuning published weights with the transformers extra.
name: vitpose
_target_: taskzoo.models.adapters.vitpose.ViTPose
keypoint_count: null
in_channels: 3
width: 768
depth: 12
heads: 12
mlp_ratio: 4
simple_decoder: false
experts: 1
expert_width: 192
expert: 0
drop_path: 0.0
norm_eps: 1.0e-12
data_crop_size: ${data.crop_size}
