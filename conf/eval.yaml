defaults:
  - common
  - _self_

sets: {} # name: folder
log_to_run: false
