# RAFT's schedule: a short linear rise, then a linear fall.
defaults: [onecycle]

pct_start: 0.05
shape: linear
cycle_momentum: false
