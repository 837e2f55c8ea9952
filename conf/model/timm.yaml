# @task keypoints
# Any backbone of timm under a heatmap head. It needs the timm extra.
name: timm
_target_: taskzoo.models.adapters.timm_heatmaps.TimmHeatmaps
keypoint_count: null # this and in_channels come from the data
in_channels: 3
backbone: resnet50.a1_in1k
pretrained: true
head: auto # auto is a feature pyramid, or transposed convolutions over a ViT; linear is HRNet's official head
head_width: null # 64 for the pyramid, 256 for the convolutions
coarsest_stride: 32 # the pyramid leaves out later stages
drop_path: 0.0
data_crop_size: ${data.crop_size}
