"""The wait for W&B's last upload, which a signal cuts short."""

import atexit
import math
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import wait

from taskzoo.core.signals import SAVED_AND_STOPPED, in_background, stop_signals

#: SLURM and `wandb agent` kill a job 30 seconds after their SIGTERM, and W&B writes its records to disk every 15.
SECONDS_AFTER_SIGNAL = 20
POLL_SECONDS = 0.1


def wait_for_upload(finish: Callable[[], None], exit_code: int) -> bool:
    """Call `finish`. Give up, and return False, soon after a signal, whether that ended the run or comes now."""
    was_stopped = exit_code in SAVED_AND_STOPPED
    deadline = time.monotonic() + SECONDS_AFTER_SIGNAL if was_stopped else math.inf

    def hurry(number: int, _frame: object) -> None:
        nonlocal deadline
        deadline = min(deadline, time.monotonic() + (0 if number == signal.SIGINT else SECONDS_AFTER_SIGNAL))

    earlier = {number: signal.signal(number, hurry) for number in stop_signals()}
    upload = in_background(finish)
    while not upload.done() and time.monotonic() < deadline:
        wait([upload], POLL_SECONDS)
    for number, handler in earlier.items():
        signal.signal(number, handler)
    # A scheduler's SIGTERM goes to every process of a job, and so may have ended W&B's own.
    if not upload.done() or (was_stopped and upload.exception()):
        atexit.register(os._exit, exit_code)  # it runs before W&B's own hook, which would wait or fail again
        return False
    upload.result()
    return True
