"""Save a W&B workspace with a task's curves and pictures. It needs a W&B login.

examples:
  taskzoo-workspace task=sr logger.entity=my-lab logger.project=taskzoo
"""

from taskzoo.cli.command import run_command


def main() -> None:
    run_command("workspace", __doc__, "taskzoo.commands.workspace:save_workspace")


if __name__ == "__main__":
    main()
