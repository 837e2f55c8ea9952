from taskzoo.engine.loggers.tensorboard import RunTensorBoardLogger

TensorBoardDashboard = RunTensorBoardLogger
