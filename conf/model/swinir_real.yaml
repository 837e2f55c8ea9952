# @task sr
# Real-world SwinIR-M: 11.7 M parameters.
defaults: [swinir_classical]

tail: nearest+conv
