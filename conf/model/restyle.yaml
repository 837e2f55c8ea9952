# @task inversion
# ReStyle on IR-SE-50, which corrects its own reconstruction in several passes.
defaults: [style_encoder]

name: restyle
_target_: taskzoo.models.style_encoder.ReStyle
trunk: ir_se
passes: 5
deltas: false
