"""The signals that ask a command to save and stop. Imports only the standard library."""

import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future

#: A kill, Ctrl-C, schedulers' warnings, a dropped terminal, and Windows' Ctrl-Break. No system has them all.
NAMES = ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGBREAK")
#: The values of `exit_status`.
SAVED_AND_STOPPED = (130, 143)


def stop_signals() -> list[signal.Signals]:
    """Return those that this system has. A hang-up that is being ignored, as under `nohup`, stays ignored."""
    present = [getattr(signal, name) for name in NAMES if hasattr(signal, name)]
    return [each for each in present if each.name != "SIGHUP" or signal.getsignal(each) != signal.SIG_IGN]


def exit_status(number: int) -> int:
    """Return the status of a command that this signal has stopped. Job scripts requeue on 143."""
    return 130 if number == signal.SIGINT else 143


def in_background(work: Callable[[], object]) -> Future[object]:
    """Start `work` in a thread that the process may leave behind, so that waiting for it can be given up."""
    outcome: Future[object] = Future()

    def call() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return outcome
