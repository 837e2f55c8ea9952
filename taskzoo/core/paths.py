"""Checks the files that a task's arguments name."""

from pathlib import Path

from taskzoo.errors import UserError


def is_missing(file: str | Path | None) -> bool:
    """Whether `file` names a local path that is not there."""
    return bool(file) and not str(file).startswith("hf:") and not Path(str(file)).expanduser().exists()


def existing(key: str, file: str | Path | None, way_out: str = "") -> str | Path | None:
    """Return `file`, the value of `task.<key>`, unless it is missing. `way_out` ends the advice."""
    if is_missing(file):
        raise UserError(f"task.{key}: {file} does not exist. Say where it is with task.{key}=FILE{way_out}.")
    return file
