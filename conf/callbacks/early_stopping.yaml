# Stops a run that no longer improves.
early_stopping:
  _target_: taskzoo.engine.callbacks.early_stopping.EarlyStopping
  monitor: ${checkpoint.monitor}
  mode: auto
  patience: 5
  min_delta: 0.0
