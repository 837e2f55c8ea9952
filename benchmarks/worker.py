"""An object that lives in a process of its own, so that its crash, hang or memory is its own too."""

import contextlib
import math
import multiprocessing
import time
import traceback
import warnings
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, wait
from typing import Any, Self

import psutil

from taskzoo.errors import UserError


class Failed(Exception):
    """The worker raised or died. Raised in a worker, its text is passed on without a traceback."""


class OutOfTime(Exception):
    """The worker had not answered by the deadline."""


def _serve(connection: Connection, build: Callable[[], object]) -> None:
    warnings.simplefilter("ignore")
    try:
        subject = build()
        while True:
            method = connection.recv()
            connection.send((True, getattr(subject, method)()))
    except (Failed, UserError) as error:
        connection.send((False, str(error)))
    except Exception:
        connection.send((False, traceback.format_exc()))


class Worker:
    """Calls the methods of what `build` returns. Deadlines are values of `time.monotonic`."""

    def __init__(self, build: Callable[[], object], start_method: str = "spawn") -> None:
        context: Any = multiprocessing.get_context(start_method)
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, build))
        self.process.start()
        theirs.close()

    def ask(self, method: str) -> None:
        """Start a call, whose result `answer` gives."""
        with contextlib.suppress(ConnectionError):  # it has ended, and `answer` says why
            self.connection.send(method)

    def answer(self, deadline: float = math.inf) -> Any:
        if not answering([self], deadline):
            raise OutOfTime
        try:
            has_worked, result = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join(1)
            raise Failed(f"The process ended with status {self.process.exitcode}.") from None
        if not has_worked:
            raise Failed(result)
        return result

    def call(self, method: str, deadline: float = math.inf) -> Any:
        self.ask(method)
        return self.answer(deadline)

    def close(self) -> None:
        """End the process, and those that it has started."""
        if self.process.is_alive():
            root = psutil.Process(self.process.pid)
            for process in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def answering(workers: Iterable[Worker], deadline: float) -> list[Worker]:
    """Wait until one of `workers` has an answer, or until `deadline`. Return those that have one."""
    owners = {worker.connection: worker for worker in workers}
    seconds = None if deadline == math.inf else max(0, deadline - time.monotonic())
    return [owners[connection] for connection in wait(list(owners), seconds)]
