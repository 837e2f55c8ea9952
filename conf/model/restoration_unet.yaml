# @task sr
# A small residual U-Net for scale 1, after CARE's: 0.5 M parameters.
name: restoration_unet
_target_: taskzoo.models.restoration_unet.RestorationUNet
scale: ${task.scale}
channels: ${task.channels}
neighbours: ${task.neighbours}
widths: [32, 64, 128]
variance: false
