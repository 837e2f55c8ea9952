# A W&B sweep of the super-resolution demo: wandb sweep --project taskzoo examples/wandb_sweep.yaml
program: scripts/train.py
method: bayes
run_cap: 12
metric:
  name: val/psnr
  goal: maximize
parameters:
  optimizer.lr:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 1.0e-2
  optimizer.betas:
    values: [[0.9, 0.99], [0.9, 0.999]]
  task.ema_decay:
    values: [null, 0.99]
  scheduler:
    values: [constant, cosine]
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - task=sr
  - trainer.max_steps=200
  - ${args}
