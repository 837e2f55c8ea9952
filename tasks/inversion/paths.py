"""Checks the files that the task's arguments name."""

from pathlib import Path

from taskzoo.errors import UserError


def existing(key: str, file: str | Path | None, way_out: str = "") -> str | Path | None:
    """Return `file`, the value of `task.<key>`, unless it is named and not there. `way_out` ends the advice."""
    if file and not str(file).startswith("hf:") and not Path(file).expanduser().exists():
        raise UserError(f"task.{key}: {file} does not exist. Say where it is with task.{key}=FILE{way_out}.")
    return file
