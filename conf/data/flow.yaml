name: flow
_target_: taskzoo.datamodules.flow.FlowData
format: auto # auto, g5nr, frames, sintel, kitti, chairs, middlebury, things, hd1k or spring
channels: ${task.channels}
crop_size: auto # auto, a side or [height, width]
augment: true
zoom: [-0.2, 0.6] # powers of two
eraser: 0.0
flip: auto # auto flips photos, but not winds
sintel_pass: both # both, clean or final
pairing: consecutive # consecutive, or ab for two by two. Both know double frames by their names
pixel_spacing: null # for predict: mm per pixel, or [x, y]
frame_interval: null # for predict: s from one frame to the next
mask: null # for predict: an image that is white where there is no flow, or a folder of them
mix: null # folders under root and their weights, as in {Sintel: 100, KITTI: 200}
variable: QV
wind_variables: null # as in [ua, va]
level: null # one, or a list
input_frames: 2
scale_input: null
wind_conversion: ${task.wind_conversion}
loss: ${task.loss}
val_gap: null # samples between training and validation in a single series
demo_images: photos # or particles
group_by: auto # what stays in one split: auto, file, sequence or folder
