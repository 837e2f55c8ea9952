# @task flow
# SEA-RAFT M: 19.7 M parameters. With task.iterations=12 it is the paper's L.
defaults: [sea_raft_s]

name: sea_raft_m
encoder_depths: [3, 4, 6]
