# @task sr
# Real-ESRGAN's compact network, a plain stack of convolutions.
defaults: [spandrel]

architecture: Compact
