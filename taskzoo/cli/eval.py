"""Score weights beside the task's baseline.

examples:
  taskzoo-eval weights=FILE                              on the run's own held-out data
  taskzoo-eval weights=FILE data.root=Set5               on another folder
  taskzoo-eval weights=FILE sets.a=Set5 sets.b=Set14     on several, in one table
  taskzoo-eval -m weights=A,B data.root=Set5             several weights, ranked

common keys:
  data.split  data.val_batch_size  trainer.devices  log_to_run  run_dir
"""

from taskzoo.cli.command import run_command


def main() -> None:
    run_command("eval", __doc__, "taskzoo.commands.evaluate:evaluate", "taskzoo.commands.sweep.launch:sweep")


if __name__ == "__main__":
    main()
