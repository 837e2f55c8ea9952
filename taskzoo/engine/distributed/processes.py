"""Starts our own commands again, as further ranks or as the jobs of a sweep."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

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


def pass_signal(child: subprocess.Popen[bytes], number: int) -> None:
    """Ask a child to stop. Windows can only kill it, but there the console's Ctrl-C reaches the child too."""
    if sys.platform != "win32":
        child.send_signal(number)


def end_with_parent() -> None:
    """In a process from `start_child`: never outlive the parent, even if that is killed."""
    if (pid := os.environ.pop(PARENT_VARIABLE, None)) is None:
        return

    def watch() -> None:
        # By its id, and not by `getppid`: a wrapper may stand between us, as a venv's python.exe does.
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(int(pid))
            while parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
