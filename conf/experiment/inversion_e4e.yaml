# @package _global_
# @task inversion
# e4e's recipe for faces (Tov et al., 2021), whose codes edit well; it needs task.arcface_file.
defaults:
  - inversion_psp
  - override /model: e4e
