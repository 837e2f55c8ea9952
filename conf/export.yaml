defaults:
  - common
  - _self_

output: null
overwrite: false
embed: false # put the frozen networks that prediction needs into a .safetensors file
