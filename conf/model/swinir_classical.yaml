# @task sr
# Classical SwinIR-M: 11.8 M parameters.
defaults: [swinir]

width: 180
depths: [6, 6, 6, 6, 6, 6]
tail: pixelshuffle
