name: flow
_target_: taskzoo.datamodules.flow.FlowData
format: auto # auto, g5nr, sintel, kitti, chairs or middlebury
channels: ${task.channels}
crop_size: auto # auto, a side or [height, width]
augment: true
sintel_pass: both # both, clean or final
variable: QV
input_frames: 2
scale_input: null
wind_conversion: ${task.wind_conversion}
group_by: auto # what stays in one split: auto, file, sequence or folder
