# @task inversion
# pSp's encoder on an IR-50 trunk: 267 M parameters for a 1024 px generator.
name: style_encoder
_target_: taskzoo.models.style_encoder.StyleEncoder
trunk: ir
widths: [64, 128, 256, 512]
depths: [3, 4, 14, 3]
input_size: 256
n_styles: 18
style_dim: 512
