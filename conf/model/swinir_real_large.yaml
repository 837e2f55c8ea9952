# @task sr
# Real-world SwinIR-L: 28.0 M parameters.
defaults: [swinir_real]

width: 240
depths: [6, 6, 6, 6, 6, 6, 6, 6, 6]
heads: 8
group_conv: 3conv
