_target_: lab_model.SubPixelNet
scale: ${task.scale}
width: 16
activation:
  _target_: torch.nn.LeakyReLU
  negative_slope: 0.1
