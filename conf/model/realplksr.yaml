# @task sr
# RealPLKSR: convolutions with large kernels on a part of the channels.
defaults: [spandrel]

architecture: RealPLKSR
