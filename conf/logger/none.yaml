# No logger beside metrics.csv, curves.png and previews/.
backend: none
_target_: pytorch_lightning.loggers.logger.DummyLogger
