# @task sr
# Lightweight SwinIR: 0.9 M parameters.
name: swinir
_target_: taskzoo.models.swinir.SwinIR
scale: ${task.scale}
channels: ${task.channels}
width: 60
depths: [6, 6, 6, 6]
heads: 6
window: 8
mlp_ratio: 2.0
tail: pixelshuffledirect
tail_width: 64
group_conv: 1conv
drop_path: 0.1
img_range: 1.0
bicubic_skip: false
gpu_attention: torch
