backend: tensorboard
_target_: taskzoo.engine.loggers.tensorboard.RunTensorBoardLogger
