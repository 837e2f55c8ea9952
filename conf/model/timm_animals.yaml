# @task keypoints
# For several animals: a centre network and a pose network on any backbone of timm. It needs the timm extra.
name: timm_animals
_target_: taskzoo.models.adapters.timm_animals.TimmAnimals
keypoint_count: null # comes from the data
backbone: resnet18.a1_in1k
pretrained: true
head_width: null # 64 for the pyramid, 256 for the convolutions over a ViT
coarsest_stride: 16 # the pose network leaves out later stages
drop_path: 0.0
data_crop_size: ${data.crop_size}
