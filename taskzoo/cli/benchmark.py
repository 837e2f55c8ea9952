"""Time training steps of a config on this machine.

examples:
  taskzoo-benchmark task=sr preset=full data.batch_size=4
  taskzoo-benchmark task=flow data.root=Sintel trainer.devices=4 steps=30

It takes the keys of train. With run_dir=DIR the figures are also written to DIR/result.json.
"""

from taskzoo.cli.command import run_command


def main() -> None:
    run_command("benchmark", __doc__, "taskzoo.commands.benchmark:benchmark")


if __name__ == "__main__":
    main()
