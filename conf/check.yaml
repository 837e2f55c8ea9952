defaults:
  - common
  - _self_

count: 16 # samples on the sheet
