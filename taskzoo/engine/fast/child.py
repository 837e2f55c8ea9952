"""Runs a trial in a fresh process, where a crash, a hang or a spoilt CUDA state harms nothing."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import psutil

from taskzoo.engine.distributed.processes import PARENT_VARIABLE, end_with_parent
from taskzoo.engine.run.failures import in_short

T = TypeVar("T")


class ChildFailed(Exception):
    """Its text completes a sentence about the trial's subject, as in "the kernels crashed"."""


def in_child(function: Callable[..., T], *args: Any, seconds: float) -> T:
    """Return what a module-level function returns in a child, or raise `ChildFailed`.

    Not `multiprocessing`, whose children would run the user's main script again.
    """
    with tempfile.TemporaryDirectory(prefix="taskzoo-trial-") as name:
        folder = Path(name)
        try:
            (folder / "job").write_bytes(pickle.dumps(sys.path) + pickle.dumps((function, args)))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ChildFailed(f"could not be sent to another process ({in_short(error)})") from None
        status = _run(folder, seconds)
        if not (folder / "result").exists():
            raise ChildFailed(
                f"took longer than {seconds:g} s" if status is None else f"crashed with status {status}"
            )
        result: T | ChildFailed = pickle.loads((folder / "result").read_bytes())
    if isinstance(result, ChildFailed):
        raise result
    return result


def _run(folder: Path, seconds: float) -> int | None:
    """Return the child's exit status, or None if its time ran out."""
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", str(folder)],
        env=os.environ | {PARENT_VARIABLE: str(os.getpid())},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # or Ctrl-C would reach it first, and count as the fast path's crash
    )
    try:
        return child.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if child.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in psutil.Process(child.pid).children(recursive=True):  # compilers
                    process.kill()
            child.kill()
            child.wait()


def serve() -> None:
    """The child's side."""
    end_with_parent()
    folder = Path(sys.argv[1])
    try:
        with (folder / "job").open("rb") as file:
            sys.path[:] = pickle.load(file)  # first, since the job may name the user's modules
            function, args = pickle.load(file)
        result = function(*args)
    except Exception as error:
        result = ChildFailed(f"failed ({in_short(error)})")
    (folder / "partial").write_bytes(pickle.dumps(result))
    (folder / "partial").rename(folder / "result")
    os._exit(0)  # a spoilt CUDA state can hang the interpreter's own exit
