# @task inversion
# pSp's encoder on its authors' IR-SE-50 trunk, which can start from ArcFace's weights.
defaults: [style_encoder]

trunk: ir_se
