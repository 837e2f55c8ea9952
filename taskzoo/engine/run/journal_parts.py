"""The files of `predict`'s journal.

Each process appends lines of JSON to a file of its own: a header, each path before it is written, each file's digest
once it is there, and each step once it is whole.
"""

import base64
import contextlib
import io
import json
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from taskzoo.io.files import file_hash

#: Format 1 has no digests, and knows its inputs only by their names and stamps.
FORMAT = 2
#: A process that is killed may have written a file this many seconds after its last line.
UNNOTED_SECONDS = 60


@dataclass(frozen=True)
class Step:
    """Inputs that were predicted together. The step without any has the files that all inputs share."""

    inputs: dict[str, str]  # the size and time of each one's files, by name
    files: dict[str, int]  # each one's size, by its path in the output folder
    #: What the writer returned for them, as text. None where that could not be saved, or was needed no more.
    records: str | None
    digests: dict[str, str] = field(default_factory=dict)  # of `files`
    #: The relative path from the output folder to each input's files.
    places: dict[str, list[str]] = field(default_factory=dict)
    details: dict[str, str] = field(default_factory=dict)  # a digest of all else that each input was given


@dataclass
class Part:
    """One process's file."""

    settings: dict[str, Any]
    listing: str  # a digest of all its command's input names
    format: int = 1
    steps: list[Step] = field(default_factory=list)
    #: The digests of the files that belong to no whole step. One is empty where the file is not as it was written.
    loose: dict[str, str] = field(default_factory=dict)
    is_finished: bool = False


def digest_of(path: Path) -> str:
    return file_hash(path)[:32]


def encoded(records: Mapping[str, Any]) -> str | None:
    if not records:
        return ""
    try:
        torch.save(dict(records), buffer := io.BytesIO())
    except (pickle.PickleError, AttributeError, TypeError):
        return None
    return base64.b64encode(buffer.getvalue()).decode()


def decoded(text: str | None) -> dict[str, Any] | None:
    """Records that only running code could restore give None, so that their inputs are predicted again."""
    if not text:
        return None if text is None else {}
    with contextlib.suppress(pickle.PickleError, RuntimeError, ValueError, EOFError):
        return dict(torch.load(io.BytesIO(base64.b64decode(text)), weights_only=True))
    return None


def read_part(path: Path, output: Path) -> Part | None:
    """Read one file of the journal of the folder `output`."""
    lines = _lines(path)
    if (header := next(lines, None)) is None:
        return None
    part = Part(header["settings"], header["listing"], header.get("format", 1))
    for line in lines:
        if "claim" in line:
            part.loose[line["claim"]] = ""
        elif "written" in line:
            part.loose |= line["written"]
        elif "step" in line:
            part.steps.append(Step(**line["step"]))
            for name in part.steps[-1].files:
                part.loose.pop(name, None)
        else:
            part.is_finished = True
    _add_missing_digests(part, output, path.stat().st_mtime)
    return part


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file, contextlib.suppress(ValueError):  # a kill may have cut the last line short
        yield from map(json.loads, file)


def _add_missing_digests(part: Part, output: Path, last_line: float) -> None:
    """Where none was noted, a file counts as untouched if it is no newer than the journal."""

    def digest(name: str, until: float, size: int | None = None) -> str:
        if not (path := output / name).is_file():
            return ""
        status = path.stat()
        return digest_of(path) if status.st_mtime <= until and size in (None, status.st_size) else ""

    for step in part.steps:
        for name in step.files.keys() - step.digests.keys():
            step.digests[name] = digest(name, last_line, step.files[name])
    for name, noted in part.loose.items():
        part.loose[name] = noted or digest(name, last_line + UNNOTED_SECONDS)
