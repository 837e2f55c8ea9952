defaults:
  - common
  - _self_

count: 16
