defaults:
  - common
  - _self_

input: null
output: null
count: null
overwrite: false
