defaults:
  - common
  - _self_

input: null
output: null
count: null
overwrite: false
resume: null # auto goes on with a stopped predict into this output
