"""Turns the failures that users can act on into short messages."""

import errno
import re

from taskzoo.errors import UserError

OUT_OF_MEMORY = (
    "Out of memory. Lower data.batch_size (with data.global_batch_size set, accumulation makes up for it) "
    "or the crop size, or set activation_checkpointing=true. In validation or prediction, lower "
    "data.val_batch_size or the task's tile size."
)


class Interrupted(SystemExit):
    """A signal has asked the command to end."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(130 if signal_number == 2 else 143)


def explain(error: BaseException) -> str | None:
    """Return the message for a known failure, or None for one that deserves its traceback."""
    text = str(error)
    if isinstance(error, UserError):
        # A loader worker's error arrives with that worker's traceback in its text.
        return re.split(r"^taskzoo\.errors\.\w+: ", text, flags=re.MULTILINE)[-1].strip()
    if type(error).__name__ == "MisconfigurationException":  # by name, as Lightning may not be imported
        return f"Lightning refuses this setting: {text}"
    if isinstance(error, MemoryError) or re.search(r"out of memory|can't allocate memory|bad_alloc", text):
        return OUT_OF_MEMORY
    if re.search(r"DataLoader worker .* (is killed|exited unexpectedly)", text):
        return "A loader worker died, most often for lack of (shared) memory. Lower data.num_workers."
    if isinstance(error, RuntimeError) and re.search(r"closed by peer|reset by peer|Broken pipe", text):
        return "Another rank has ended, so this one stops too. Continue the run with resume=RUN_DIR."
    if isinstance(error, RuntimeError) and re.search(r"Timed out (waiting|after)", text):
        return "Another rank did not answer within strategy.timeout. Continue the run with resume=RUN_DIR."
    cause = error if isinstance(error, OSError) else error.__context__
    if isinstance(cause, OSError) and cause.errno in (
        errno.ENOSPC,
        errno.EDQUOT,
        errno.EFBIG,
        errno.EACCES,
        errno.EROFS,
    ):
        place = f"Cannot write {cause.filename}" if cause.filename else "Cannot write"
        return f"{place}: {cause.strerror}. Earlier files are whole. Free space or mend the permissions, and run again."
    return None
