# @task flow
# SEA-RAFT M, of 19.7 M parameters, which with `task.iterations=12` is the paper's L.
defaults: [sea_raft_s]

name: sea_raft_m
encoder_depths: [3, 4, 6]
