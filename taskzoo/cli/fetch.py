"""Download every network that a config needs, so that the run itself needs no connection.

examples:
  taskzoo-fetch task=sr task.losses.vgg=1
  taskzoo-fetch weights=hf:google/ddpm-cifar10-32

Give it the arguments that you will give to train, eval or predict.
"""

from taskzoo.cli.command import run_command


def main() -> None:
    run_command("fetch", __doc__, "taskzoo.commands.fetch:fetch")


if __name__ == "__main__":
    main()
