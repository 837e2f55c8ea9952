early_stopping:
  _target_: taskzoo.engine.callbacks.early_stopping.EarlyStopping
  monitor: ${checkpoint.monitor}
  mode: auto # auto, min or max
  patience: 5 # validations
  min_delta: 0.0
