# @task keypoints
# For several animals: a centre network and a pose network, on any backbone of timm (the timm extra) or on a small one of ours.
name: timm_animals
_target_: taskzoo.models.adapters.timm_animals.TimmAnimals
keypoint_count: null
backbone: resnet18.a1_in1k
pretrained: true
head_width: null
coarsest_stride: 16
drop_path: 0.0
data_crop_size: ${data.crop_size}
