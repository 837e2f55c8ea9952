# @package _global_
# Heatmaps of landmarks and contours with the Unity HRNet.
defaults:
  - override /model: hrnet
  - override /data: keypoints
  - override /optimizer: adam
  - override /scheduler: cosine

task:
  name: keypoints
  _target_: taskzoo.tasks.keypoints.Keypoints
  keypoint_names: null # this and the next two come from the labels
  curve_names: null
  colours: null
  framing: auto # auto, frame, fit or box
  neighbour_offset: 0 # 5 also shows the frames 5 before and after, as 9 channels
  targets: # sds are in heatmap cells
    dot_sd: 4.0
    curve_sd: 2.0
    dot_weight_sd: 20.0
    curve_weight_sd: 10.0
    dot_weight: 80
    curve_weight: 20
  losses: { clamp: 1.0, sum: null, kl: null } # 0 logs a loss without training on it
  loss_keypoints: null
  log_lengths: false
  lengths: null # {name: [keypoint, keypoint]}; null is lvid, septum and posterior_wall where they exist
  curve_anchors: null # {curve: [keypoint, ...]}, besides those of Unity's curves
  chambers: {} # {name: {contour: curve}} measures volumes and beats; see experiment=keypoints_heart
  min_confidence: 0.05
  pck_threshold: 0.05 # of the longer side of the box or frame
  oks_sigmas: null # {keypoint: sigma}, besides COCO's
  tile: 1536
  flip_test: false # true averages each answer with that for the mirrored image
  skeleton: null # [[keypoint, keypoint], ...] to join in pictures; null takes the labels' own
  output_formats: [] # predict also writes labels to correct: any of coco, dlc and slp
  frames_to_correct: 20 # how many of each video's frames go into those
  smooth_frames: 1 # a video's points are medians over this odd number of frames
  animals: null # auto or a count finds several in a frame; see experiment=keypoints_animals
  animal_size: null # px across the circle that holds one; this and the next come from the labels
  centre_keypoints: null # an animal's centre is their mean
  min_centre_confidence: 0.25
  track_gap: 50 # without a count, a track ends after so many frames out of sight
  data_skeleton: null # these three come from the data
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
