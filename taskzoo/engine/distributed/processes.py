"""Starts our own commands again, as further ranks or as the jobs of a sweep."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

PARENT_VARIABLE = "TASKZOO_PARENT_PID"


def command_line(command: str) -> list[str]:
    """Return the start of a command line that runs this command again."""
    script = Path(sys.argv[0])
    if (
        script.name in (f"{command}.py", f"taskzoo-{command}")
        and script.is_file()
        and script.parent.name != "cli"
    ):
        return [sys.executable, str(script.absolute())]
    return [sys.executable, "-P", "-m", f"taskzoo.cli.{command}"]


def start_child(command: list[str], **variables: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(command, env=os.environ | variables | {PARENT_VARIABLE: str(os.getpid())})


def end_with_parent() -> None:
    """In a process from `start_child`: never outlive the parent, even if that is killed."""
    if (parent := os.environ.pop(PARENT_VARIABLE, None)) is None:
        return

    def watch() -> None:
        while os.getppid() == int(parent):
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
