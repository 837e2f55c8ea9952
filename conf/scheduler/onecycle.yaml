# The rate rises to optimizer.lr and falls again, as in torch's OneCycleLR.
defaults: [constant]

name: onecycle
_target_: taskzoo.core.schedules.OneCycle
pct_start: 0.3
shape: cosine
div_factor: 25.0
final_div_factor: 1.0e4
cycle_momentum: true
base_momentum: 0.85
max_momentum: 0.95
