backend: none
_target_: pytorch_lightning.loggers.logger.DummyLogger
