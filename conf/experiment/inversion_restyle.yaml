# @package _global_
# @task inversion
# ReStyle's recipe for faces (Alaluf et al., 2021), which needs task.arcface_file.
# Add model=restyle_e4e for the variant that is trained as e4e is.
defaults:
  - inversion_psp
  - override /model: restyle

data:
  batch_size: 2 # the encoder keeps the activations of all five passes
