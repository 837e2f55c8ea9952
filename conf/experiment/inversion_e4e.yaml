# @package _global_
# @task inversion
# e4e's recipe for faces (Tov et al., 2021). model=e4e brings its stages, its delta loss and its discriminator.
defaults:
  - inversion_psp
  - override /model: e4e
