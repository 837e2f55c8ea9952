# Keys of every command. Later entries beat earlier ones, and the command line beats them all.
defaults:
  - _self_
  - model: null
  - data: null
  - optimizer: adam
  - scheduler: constant
  - strategy: auto
  - logger: wandb
  - callbacks: none
  - task: sr
  - optional model_recipe: ${task}_${model} # what a model changes about its task's recipe
  - demo: null # added when the preset is demo or tiny
  - tiny: null # added when the preset is tiny
  - experiment: null
  - experiment_demo: null # added when the preset is demo or tiny, if the experiment has one

preset: auto
weights: null
needs_weights: null
from_scratch: false
run_dir: null
seed: 0
precision: auto
compile: auto
kernels: auto
trial_seconds: 600
activation_checkpointing: false

task:
  ema_decay: null
  ema_warmup: true

data:
  root: null
  val_root: null
  test_root: null
  split: auto
  val_fraction: 0.1
  split_seed: 0
  folds: null
  fold: 0
  train_on: null
  batch_size: 8
  global_batch_size: null
  val_batch_size: 1
  num_workers: auto
  on_error: stop

trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  max_steps: null
  max_epochs: null
  val_check_interval: 1ep
  accumulate_grad_batches: 1
  gradient_clip_val: null
  limit_val_batches: null
  log_every_n_steps: 50
  fast_dev_run: false
  deterministic: false
  sync_batchnorm: true
  max_nonfinite_steps: 20

checkpoint:
  monitor: null
  mode: auto
  every: null
  every_minutes: 15
  keep_every: null
  copy_to: null

parameters:
  freeze: []
  no_decay: []
  groups: {}
  layer_decay: null
  lora_rank: null

limits:
  max_pixels: null
  max_label_bytes: null
