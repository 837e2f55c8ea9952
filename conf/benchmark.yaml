defaults:
  - common
  - _self_

steps: 10
max_seconds: 60
