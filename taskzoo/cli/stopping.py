"""What a signal does wherever a command has no better answer to it."""

import os
import signal
import sys
import threading
import time

from taskzoo.core.signals import exit_status, stop_signals
from taskzoo.engine.run.failures import Interrupted

#: A dropped terminal hangs up twice, and the second signal must not cut the tidying up short.
SAME_REQUEST_SECONDS = 2
RETRY_SECONDS = 0.05


class StopAtSignal:
    """Ends the process at a stopping signal: at once until `begin_work`, and then by raising `Interrupted`."""

    def __init__(self) -> None:
        self._number = 0
        self._deaf_until = 0.0
        self._report_unraisable = sys.unraisablehook
        # Nothing needs tidying yet, and an exception would not pass through every library's import.
        for number in stop_signals():
            signal.signal(number, lambda number, _frame: os._exit(exit_status(number)))

    def begin_work(self) -> None:
        """Call this before the command writes or starts anything."""
        sys.unraisablehook = self._retry
        for number in stop_signals():
            signal.signal(number, self._interrupt)

    def _interrupt(self, number: int, _frame: object) -> None:
        if time.monotonic() >= self._deaf_until:
            self._number = number
            self._deaf_until = time.monotonic() + SAME_REQUEST_SECONDS
            raise Interrupted(number)

    def _retry(self, unraisable: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that is raised in a finaliser, so the signal is sent again."""
        if not isinstance(unraisable.exc_value, Interrupted):
            self._report_unraisable(unraisable)
            return
        self._deaf_until = 0.0
        threading.Timer(RETRY_SECONDS, signal.raise_signal, [self._number]).start()
