defaults:
  - common
  - _self_

steps: 10 # timed, after three of warm-up
max_seconds: 60 # fewer steps are timed if they take longer than this
