# @package _global_
# The drawn animals need no download. With any data.root, the backbone is the recipe's.
demo_backbone:
  drawn: small
  root_None: ${demo_backbone.drawn}

model:
  backbone: ${oc.select:demo_backbone.root_${data.root},resnet18.a1_in1k}
