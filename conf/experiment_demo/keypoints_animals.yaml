# @package _global_
# The drawn animals need no download. With any data.root, the backbone and its rate are the recipe's.
drawn_demo:
  backbone: small
  root_None: ${drawn_demo.backbone}
  lr_small: 1.0e-2

model:
  backbone: ${oc.select:drawn_demo.root_${data.root},resnet18.a1_in1k}

optimizer:
  lr: ${oc.select:drawn_demo.lr_${oc.select:model.backbone,none},2.0e-3}
