"""Train a model.

examples:
  taskzoo-train task=sr                                     the demo: bundled data and a small model
  taskzoo-train task=sr data.root=DIV2K trainer.devices=4   the full-size model on your data
  taskzoo-train weights=FILE data.root=photos               fine-tune
  taskzoo-train resume=runs/sr/2027-01-05_10-00-00          continue a run
  taskzoo-train -m task=sr optimizer.lr=1e-4,3e-4           sweep

common keys:
  data.root  data.val_root  data.batch_size  data.global_batch_size  trainer.devices  trainer.max_steps
  optimizer.lr  precision  compile  preset  run_dir  seed
"""

from taskzoo.cli.command import run_command


def main() -> None:
    run_command("train", __doc__, "taskzoo.commands.train:train", "taskzoo.commands.sweep.launch:sweep")


if __name__ == "__main__":
    main()
