# @task sr
# ESRGAN's RRDBNet, which is also Real-ESRGAN's network.
defaults: [spandrel]

architecture: ESRGAN
