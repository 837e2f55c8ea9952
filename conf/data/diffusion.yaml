name: diffusion
_target_: taskzoo.datamodules.diffusion.DiffusionData
image_size: ${task.image_size}
channels: ${task.channels}
conditional: ${task.conditional}
classes: ${task.classes}
condition: ${task.condition}
prompts: ${task.prompts}
autoencoder: ${task.autoencoder}
mask_file: ${task.mask_file}
scale: ${task.scale}
condition_channels: ${task.condition_channels}
target_depth: ${task.target_depth}
flip: false
captions: auto
dataset: null
download: false
normalise: auto
group_by: auto
# For task.condition=image
condition_root: null
val_condition_root: null
format: auto
degradation: bicubic
noise_sigma: 15.0
jpeg_quality: 40
# Each range is null, which keeps the degradation's own value.
damage: {
  clean_prob, video_prob, video_codecs, video_qp_range, blur_prob, kernel_range, sinc_prob, kernel_prob, blur_sigma,
  betag_range, betap_range, resize_prob, resize_range, resize_mode_list, gaussian_noise_prob, noise_range,
  poisson_scale_range, gray_noise_prob, jpeg_prob, jpeg_range, blur_prob2, kernel_range2, sinc_prob2, kernel_prob2,
  blur_sigma2, betag_range2, betap_range2, resize_prob2, resize_range2, resize_mode_list2, gaussian_noise_prob2,
  noise_range2, poisson_scale_range2, gray_noise_prob2, jpeg_prob2, jpeg_range2, resize_mode_list3, final_sinc_prob,
  final_kernel_range, antialias
  }
