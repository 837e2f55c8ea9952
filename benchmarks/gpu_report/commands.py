"""Runs the real commands, each in a process of its own."""

import importlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu_report.machine import START_METHOD
from benchmarks.worker import Failed

STOPPED_AND_SAVED = 143
LOG = "output.txt"


def run_apart(function: Callable[..., object], *arguments: Any) -> int:
    """Return the exit status of `function` in a child. Compute nothing before, as threads do not survive a fork."""
    context: Any = multiprocessing.get_context(START_METHOD)
    process = context.Process(target=function, args=arguments)
    process.start()
    process.join()
    return int(process.exitcode)


def print_to(log: Path) -> None:
    """Send all output of this process to `log`, which is emptied."""
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def _command(name: str, words: Sequence[str], log: Path, prepare: Callable[[], object] | None) -> None:
    print_to(log)
    sys.argv = [f"{name}.py", *words]
    if prepare:
        prepare()
    importlib.import_module(f"taskzoo.cli.{name}").main()


def run(
    name: str,
    words: Sequence[str],
    folder: Path,
    status: int = 0,
    prepare: Callable[[], object] | None = None,
) -> str:
    """Return what the command printed, which is kept in `folder`. Raise `Failed` unless it ends with `status`."""
    found = run_apart(_command, name, words, folder / LOG, prepare)
    output = (folder / LOG).read_text(errors="replace")
    if found != status:
        raise Failed(f"{name} {' '.join(words)} ended with status {found}.\n{output}")
    return output


def weights_of(run_folder: Path) -> Path:
    return run_folder / "checkpoints" / "last.ckpt"
