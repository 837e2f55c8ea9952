# @task keypoints
# ViTPose-B: 90 M parameters. It needs the transformers extra, and is meant to start from weights=.
name: vitpose
_target_: taskzoo.models.adapters.vitpose.ViTPose
keypoint_count: null # this and in_channels come from the data
in_channels: 3
width: 768
depth: 12
heads: 12
mlp_ratio: 4
simple_decoder: false
experts: 1 # ViTPose+ has one for each data set
expert_width: 192
expert: 0 # the one to use; 0 is COCO's
drop_path: 0.0
norm_eps: 1.0e-12
data_crop_size: ${data.crop_size}
