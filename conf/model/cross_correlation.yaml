# @task flow
# Classical PIV with window deformation, which `eval` and `predict` run without weights.
name: cross_correlation
_target_: taskzoo.models.piv.CrossCorrelation
windows: [64, 32, 16]
