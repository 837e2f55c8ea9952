defaults:
  - common
  - _self_

sets: {}
log_to_run: false
