# @task inversion
# pSp's encoder on a ResNet-34 trunk, which can start from ImageNet's weights.
defaults: [style_encoder]

trunk: resnet
depths: [3, 4, 6, 3]
