backend: tensorboard
_target_: taskzoo.engine.dashboards.tensorboard.TensorBoardDashboard
