# @task inversion
# e4e on IR-SE-50: one shared style and small deltas, which reconstruct less closely than pSp's and edit better.
defaults: [style_encoder]

name: e4e
_target_: taskzoo.models.style_encoder.E4E
trunk: ir_se
