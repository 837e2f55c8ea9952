defaults:
  - common
  - _self_

output: null
format: auto # auto goes by the suffix of output; a task's page names any format that is a folder
overwrite: false
embed: auto # put the frozen networks that prediction needs into a .safetensors file; auto leaves out those on a hub
