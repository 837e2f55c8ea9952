defaults:
  - common
  - _self_

resume: null
