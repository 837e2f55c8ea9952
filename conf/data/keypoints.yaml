name: keypoints
_target_: taskzoo.datamodules.keypoints.KeypointData
keypoint_names: ${task.keypoint_names}
curve_names: ${task.curve_names}
framing: ${task.framing}
neighbour_offset: ${task.neighbour_offset}
targets: ${task.targets}
losses: ${task.losses}
loss_keypoints: ${task.loss_keypoints}
colours: ${task.colours}
animals: ${task.animals}
animal_size: ${task.animal_size}
centre_keypoints: ${task.centre_keypoints}
chambers: ${task.chambers}
format: auto # auto, unity, coco, dlc, yolo, cvat, labelme or label_studio
labels_file: null
spacing_file: null
pixel_spacing: null # mm per pixel of every image, or [x, y]
exif_labels: auto # auto, stored or upright
allow_swapped_size: false # true accepts labels that state width and height the wrong way round
normalise: auto # auto, range or percentile
group_by: auto # what stays in one split: auto, file, sequence or folder
crop_size: auto # a side or [height, width]; auto is 640, or 256 for boxes
train_size: null # training sees at most this much of the crop
box_padding: 1.25
image_is_box: false # true takes an image without a box as already cut to its object
min_box_score: 0.0 # predict leaves out a detector's boxes below it
tracks_file: null # under task.animals, predict takes the animals and their ids from another tracker's boxes
augment: true
augmentation:
  shift: 0.25 # of half the crop
  scale: 0.6 # this, aspect and gamma limit natural logarithms
  aspect: 0.2
  rotation: 40.0 # degrees
  shear: 20.0
  gamma: 0.8
  blank_middle: 0.3 # how often only the neighbouring frames are shown
  contrast: 0.0 # limits a natural logarithm
  noise: 0.0 # the greatest sd, as a share of white
  occlusion: 0.0 # the longest side of a patch that hides the image, as a share of the image's
  pasting: 0.0 # under task.animals, the chance of each of two copies of an animal beside the cropped one
any_heading: false # true turns images all the way round, for animals seen from above; auto asks the labels
flip: auto # auto, true or false
flip_pairs: null
demo_count: 640
demo_images: long_axis # the phantoms of the demo: long_axis, or apical views of beating hearts
