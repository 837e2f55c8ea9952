# @task inversion
# pSp's own trunk, with squeeze-excitation. It can start from ArcFace.
defaults: [style_encoder]

trunk: ir_se
