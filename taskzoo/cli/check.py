"""Read all of a data set, say what it holds, and list every problem.

examples:
  taskzoo-check task=sr data.root=DIV2K
  taskzoo-check task=keypoints data.root=scans data.crop_size=512 count=32

It saves a sheet of `count` augmented samples, and exits non-zero if training would stop on this data.

common keys:
  data.root  data.val_root  data.on_error  data.num_workers  count  run_dir
"""

from taskzoo.cli.command import run_command


def main() -> None:
    run_command("check", __doc__, "taskzoo.commands.check:check")


if __name__ == "__main__":
    main()
