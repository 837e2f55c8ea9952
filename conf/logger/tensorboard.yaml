# TensorBoard's files, in the run's folder. It needs the tensorboard extra.
backend: tensorboard
_target_: taskzoo.engine.loggers.tensorboard.RunTensorBoardLogger
