# @task flow
# Classical PIV with window deformation. eval and predict run it without weights.
name: cross_correlation
_target_: taskzoo.models.piv.CrossCorrelation
windows: [64, 32, 16] # a side for each pass
