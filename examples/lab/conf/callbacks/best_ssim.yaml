_target_: pytorch_lightning.callbacks.ModelCheckpoint
monitor: val/ssim
mode: max
filename: best_ssim
