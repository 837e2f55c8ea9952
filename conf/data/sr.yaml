name: sr
_target_: taskzoo.datamodules.sr.SuperResolutionData
scale: ${task.scale}
channels: ${task.channels}
neighbours: ${task.neighbours}
normalise: auto # auto, range or percentile
patch_size: 64
augment: true
shuffle_colours: false
degradation: bicubic # bicubic, mild, real, noise, jpeg, or a _target_ of your own
noise_sigma: 15.0 # in levels of 255
jpeg_quality: 40
sharpen: false
noisy: false # images without a partner are inputs that have no truth, for Noise2Void
demo_images: photos # or stacks
format: auto # auto, photos or paired
lr_root: null
val_lr_root: null
group_by: auto # what stays in one split: auto, file, sequence or folder
damage: # null keeps the degradation's own value
  # For any degradation
  clean_prob: null
  video_prob: null
  video_codecs: null
  video_qp_range: null
  # The first pass of mild and real
  blur_prob: null
  kernel_range: null
  sinc_prob: null
  kernel_prob: null
  blur_sigma: null
  betag_range: null
  betap_range: null
  resize_prob: null
  resize_range: null
  resize_mode_list: null
  gaussian_noise_prob: null
  noise_range: null
  poisson_scale_range: null
  gray_noise_prob: null
  jpeg_prob: null
  jpeg_range: null
  # Their second pass
  blur_prob2: null
  kernel_range2: null
  sinc_prob2: null
  kernel_prob2: null
  blur_sigma2: null
  betag_range2: null
  betap_range2: null
  resize_prob2: null
  resize_range2: null
  resize_mode_list2: null
  gaussian_noise_prob2: null
  noise_range2: null
  poisson_scale_range2: null
  gray_noise_prob2: null
  jpeg_prob2: null
  jpeg_range2: null
  # Their last resizing and filter
  resize_mode_list3: null
  final_sinc_prob: null
  final_kernel_range: null
  antialias: null # in all three resizings
