defaults:
  - common
  - _self_

input: null
output: null
count: null
frames: null
frame_step: 1
overlay: true
output_format: auto
video_quality: 67
overwrite: false
resume: null
