"""Run weights on new files.

examples:
  taskzoo-predict weights=FILE input=photos output=out
  taskzoo-predict weights=hf:google/ddpm-cifar10-32 count=16 output=out

common keys:
  overwrite  data.val_batch_size  trainer.devices  precision  seed
"""

from taskzoo.cli.command import run_command


def main() -> None:
    run_command("predict", __doc__, "taskzoo.commands.predict:predict")


if __name__ == "__main__":
    main()
