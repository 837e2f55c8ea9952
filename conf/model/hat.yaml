# @task sr
# HAT: a transformer with window, channel and overlapping attention.
defaults: [spandrel]

architecture: HAT
