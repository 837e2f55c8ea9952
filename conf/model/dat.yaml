# @task sr
# DAT-2: a transformer that attends over space and over channels in turn.
defaults: [spandrel]

architecture: DAT
