# @package _global_
# Finds named points and curves in images, video and DICOM, and measures lengths between points.
defaults:
  - override /model: hrnet
  - override /data: keypoints
  - override /optimizer: adam
  - override /scheduler: cosine

task:
  name: keypoints
  _target_: taskzoo.tasks.keypoints.Keypoints
  keypoint_names: null
  curve_names: null
  colours: null
  framing: auto
  neighbour_offset: 0
  targets:
    dot_sd: 4.0
    curve_sd: 2.0
    dot_weight_sd: 20.0
    curve_weight_sd: 10.0
    dot_weight: 80
    curve_weight: 20
  losses: { clamp: 1.0, sum: null, kl: null }
  loss_keypoints: null
  log_lengths: false
  lengths: null
  curve_anchors: null
  chambers: {}
  min_confidence: 0.05
  pck_threshold: 0.05
  oks_sigmas: null
  tile: 1536
  flip_test: false
  skeleton: null
  output_formats: []
  frames_to_correct: 20
  smooth_frames: 1
  animals: null
  animal_size: null
  centre_keypoints: null
  min_centre_confidence: 0.25
  track_gap: 50
  data_skeleton: null
  data_flip_pairs: null
  data_individuals: null

optimizer:
  lr: 1.0e-3

scheduler:
  warmup: 500

data:
  batch_size: 4
  val_batch_size: 4

trainer:
  max_epochs: 300
