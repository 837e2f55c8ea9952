# @task sr
# SPAN: plain convolutions, whose branches fold into one for inference.
defaults: [spandrel]

architecture: SPAN
