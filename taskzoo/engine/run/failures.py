"""Turns the failures that users can act on into short messages."""

import errno
import re

from taskzoo.core.signals import exit_status
from taskzoo.errors import UserError

OUT_OF_MEMORY = (
    "Out of memory. For eval and predict, set data.val_batch_size=1 or a smaller task.tile. For training, set "
    "data.batch_size=auto or activation_checkpointing=true."
)
CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EPERM, errno.EROFS)
BAD_PATHS: dict[int | None, str] = {
    errno.ENAMETOOLONG: "the name is longer than this file system allows. Choose a shorter one.",
    errno.ENOTDIR: "a part of this path is a file, not a folder. Choose another path.",
    errno.EEXIST: "this is a file, where a folder is needed. Choose another path.",
    errno.EISDIR: "this is a folder, where a file is needed. Choose another path.",
    errno.ELOOP: "a link in this path leads back to itself. Mend the link, or choose another path.",
}


class Interrupted(SystemExit):
    """A signal has asked the command to end."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(exit_status(signal_number))


def in_short(error: Exception) -> str:
    error = getattr(error, "inner_exception", error)  # torch wraps what its compiler raised
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def is_out_of_memory(error: BaseException) -> bool:
    pattern = r"out of memory|can't allocate memory|bad_alloc"
    return isinstance(error, MemoryError) or re.search(pattern, str(error)) is not None


def explain(error: BaseException) -> str | None:
    """Return the message for a known failure, or None for one that deserves its traceback."""
    text = str(error)
    if isinstance(error, UserError):
        # A loader worker's error arrives with that worker's traceback in its text.
        return re.split(r"^taskzoo\.errors\.\w+: ", text, flags=re.MULTILINE)[-1].strip()
    if type(error).__name__ == "MisconfigurationException":  # by name, as Lightning may not be imported
        return f"Lightning refuses this setting: {text}"
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    if re.search(r"DataLoader worker .* (is killed|exited unexpectedly)", text):
        return "A loader worker died, most often for lack of (shared) memory. Lower data.num_workers."
    if "Duplicate GPU detected" in text:
        return "Two ranks were given the same GPU. Ask for one each, as with --gpus-per-node=4 --ntasks-per-node=4."
    if isinstance(error, RuntimeError) and "connectFullMesh" in text:
        return (
            "The ranks found each other, but gloo could not connect them, most often because a node's name resolves "
            "to loopback. Set GLOO_SOCKET_IFNAME to the interface that joins the nodes; `ip address` lists them."
        )
    if isinstance(error, RuntimeError) and re.search(r"closed by peer|reset by peer|Broken pipe", text):
        return "Another rank has ended, so this one stops too. Continue the run with resume=RUN_DIR."
    if isinstance(error, RuntimeError) and re.search(r"Timed out (waiting|after)", text):
        return "Another rank did not answer within strategy.timeout. Continue the run with resume=RUN_DIR."
    cause = error if isinstance(error, OSError) else error.__context__
    return _explain_file_error(cause) if isinstance(cause, OSError) else None


def _explain_file_error(error: OSError) -> str | None:
    path = error.filename2 or error.filename  # the second is where a temporary file was to be moved
    if error.errno in CANNOT_WRITE:
        place = f"Cannot write {path}" if path else "Cannot write"
        return f"{place}: {error.strerror}. Earlier files are whole. Free space or mend the permissions, and run again."
    return f"{path}: {BAD_PATHS[error.errno]}" if path and error.errno in BAD_PATHS else None
