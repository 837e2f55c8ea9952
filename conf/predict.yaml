defaults:
  - common
  - _self_

input: null
output: null
count: null
frames: null # [FIRST,LAST] of each video, counted from 0, both included
frame_step: 1 # takes every so many frames
overlay: true # false draws no pictures or labelled videos of keypoints and flow
output_format: auto # of the images: auto, png, jpg, webp or tiff
video_quality: 67 # 0 to 100
overwrite: false
resume: null # auto goes on with a stopped predict into this output
