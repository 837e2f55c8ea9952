# @package _global_
# @task flow
# WindFlow's recipe for PWC-Net, which is that for FlowNetS, with the network's arithmetic corrected.
defaults:
  - flow_original_flownets
  - override /model: pwcnet
