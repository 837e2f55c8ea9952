defaults:
  - common
  - _self_

output: null
format: auto
overwrite: false
embed: auto
