# @task inversion
# A ResNet-34 trunk without the max pool. It can start from ImageNet.
defaults: [style_encoder]

trunk: resnet
depths: [3, 4, 6, 3]
