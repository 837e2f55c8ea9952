"""Runs a trial in a fresh process, where a crash, a hang or a spoilt CUDA state harms nothing."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import psutil

from taskzoo.engine.distributed.processes import PARENT_VARIABLE, end_with_parent
from taskzoo.engine.run.failures import in_short

T = TypeVar("T")


class ChildFailed(Exception):
    """Its text completes a sentence about the trial's subject, as in "the kernels crashed"."""


def in_child(function: Callable[..., Iterator[T]], *args: Any, seconds: float) -> Iterator[T]:
    """Yield what a module-level generator function yields in a child. If that then fails, raise `ChildFailed`.

    Not `multiprocessing`, whose children would run the user's main script again.
    """
    with tempfile.TemporaryDirectory(prefix="taskzoo-trial-") as name:
        folder = Path(name)
        try:
            (folder / "job").write_bytes(pickle.dumps(sys.path) + pickle.dumps((function, args)))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ChildFailed(f"could not be sent to another process ({in_short(error)})") from None
        status = _run(folder, seconds)
        for file in sorted(folder.glob("*.result")):
            if isinstance(result := pickle.loads(file.read_bytes()), ChildFailed):
                raise result
            yield result
    if status is None:
        raise ChildFailed(f"took longer than {seconds:g} s")
    if status:
        raise ChildFailed(f"crashed with status {status}")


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
    for number, result in enumerate(_results(folder / "job")):
        (folder / "partial").write_bytes(pickle.dumps(result))
        (folder / "partial").rename(folder / f"{number:06}.result")
    os._exit(0)  # a spoilt CUDA state can hang the interpreter's own exit


def _results(job: Path) -> Iterator[Any]:
    try:
        with job.open("rb") as file:
            sys.path[:] = pickle.load(file)  # first, since the job may name the user's modules
            function, args = pickle.load(file)
        yield from function(*args)
    except Exception as error:
        yield ChildFailed(f"failed ({in_short(error)})")
