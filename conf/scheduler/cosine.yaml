# The rate falls along half a cosine.
defaults: [constant]

name: cosine
_target_: taskzoo.core.schedules.Cosine
final_factor: 0.0
