# @task keypoints
# Any of timm's pretrained backbones under a heatmap head, which needs the timm extra.
name: timm
_target_: taskzoo.models.adapters.timm_heatmaps.TimmHeatmaps
keypoint_count: null
in_channels: 3
backbone: resnet50.a1_in1k
pretrained: true
head: auto
head_width: null
coarsest_stride: 32
drop_path: 0.0
data_crop_size: ${data.crop_size}
