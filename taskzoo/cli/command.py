"""How every command begins and ends. It imports no library, so that signals are handled from the start."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from taskzoo.cli.stopping import StopAtSignal
from taskzoo.engine.run.failures import Interrupted


def run_command(name: str, about: str | None, function: str, sweep: str | None = None) -> None:
    """Parse the command line, run `function` on its settings, and exit with the right status.

    `function` and `sweep` are `module:name`, and are imported only once the typos have been answered.
    """

    def run(stop: StopAtSignal) -> int:
        from taskzoo.cli.arguments import run_arguments

        return run_arguments(name, about or "", function, sweep, stop)

    run_safely(run)


def run_safely(run: Callable[[StopAtSignal], int]) -> None:
    """Call `run` with the signal handlers in place, and exit with the status that it returns."""
    stop = StopAtSignal()
    try:
        if status := run(stop):
            _leave(status)
    except Interrupted as interrupted:
        _leave(interrupted.code)


def _leave(code: object) -> NoReturn:
    is_heard = False
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
        is_heard = True
    distributed = sys.modules.get("torch.distributed")
    if is_heard and not (distributed and distributed.is_initialized()):
        raise SystemExit(code)
    # With its peers gone, a process group's destructors can hang, or abort with another status.
    # With its terminal gone, Python would exit with 120.
    os._exit(code if isinstance(code, int) else 1)
