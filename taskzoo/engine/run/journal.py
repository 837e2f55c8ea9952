"""What `predict` has written into a folder, so that a stopped one can go on.

Each process appends lines of JSON to a file of its own: a header, each path before it is written, and each step
once it is whole. Commands with other inputs may be writing into the same folder meanwhile.
"""

import base64
import contextlib
import hashlib
import io
import json
import pickle
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from taskzoo.core.items import Item
from taskzoo.errors import UserError
from taskzoo.io.files import atomic_write, partial_files_of

FOLDER = ".taskzoo-predict"


@dataclass(frozen=True)
class Step:
    """Inputs that were predicted together."""

    inputs: dict[str, str]  # each one's stamp, by name
    files: dict[str, int]  # each one's size, by its path in the output folder
    #: What the writer returned for them, as text. None where that could not be saved, or was needed no more.
    records: str | None


@dataclass
class Part:
    """One process's file."""

    settings: dict[str, Any]
    listing: str  # a digest of all its command's input names
    claimed: set[str] = field(default_factory=set)
    steps: list[Step] = field(default_factory=list)
    is_finished: bool = False


@dataclass(frozen=True)
class Earlier:
    """What stopped commands with these settings have left."""

    steps: list[Step] = field(default_factory=list)  # those that need no repeating
    records: dict[str, Any] = field(default_factory=dict)  # by input name
    claimed: frozenset[str] = frozenset()  # the paths that are theirs, and so may be written again
    is_finished: bool = False

    @property
    def names(self) -> frozenset[str]:
        return frozenset(name for step in self.steps for name in step.inputs)


class Journal:
    """`settings` holds, as plain values, everything besides the inputs that decides the results."""

    def __init__(self, output: Path, settings: Mapping[str, Any], items: Sequence[Item]) -> None:
        self.output = output
        self.items = {item.name: item for item in items}
        self.settings = json.loads(json.dumps(settings, default=str))
        self.listing = hashlib.sha256(json.dumps(list(self.items)).encode()).hexdigest()[:16]
        self._final = output / FOLDER / f"{self.listing}.jsonl"
        self._file = output / FOLDER / f"{self.listing}.{secrets.token_hex(4)}.jsonl"

    # Writing.

    def claim(self, relative: str) -> None:
        """Call it before writing a file."""
        self._append({"claim": relative})

    def add(self, names: Iterable[str], files: Iterable[str], records: Mapping[str, Any]) -> Step:
        """Call it once these inputs' files are whole."""
        step = Step({name: _stamp(self.items[name]) for name in names}, self._sizes(files), _encoded(records))
        self._append({"step": asdict(step)})
        return step

    def finish(self, steps: Iterable[Step], shared_files: Iterable[str]) -> None:
        """Replace all parts of this command with one, which leaves out the records."""
        ordered = sorted(steps, key=lambda step: list(step.inputs))
        ordered.append(Step({}, self._sizes(shared_files), None))
        lines = [{"step": asdict(replace(step, records=None) if step.records else step)} for step in ordered]
        with atomic_write(self._final) as temporary, temporary.open("w", encoding="ascii") as file:
            file.writelines(json.dumps(line) + "\n" for line in (self._header(), *lines, {"finished": True}))
        self._remove_unfinished()

    def forget(self) -> None:
        """Drop what earlier commands on these inputs have noted, as their files are to be replaced."""
        self._final.unlink(missing_ok=True)
        self._remove_unfinished()

    def _unfinished(self) -> list[Path]:
        return list(self._final.parent.glob(f"{self.listing}.*.jsonl"))

    def _remove_unfinished(self) -> None:
        for path in self._unfinished():
            path.unlink()

    def _header(self) -> dict[str, Any]:
        return {"settings": self.settings, "listing": self.listing}

    def _append(self, line: Mapping[str, Any]) -> None:
        lines = [line]
        if not self._file.exists():
            self._file.parent.mkdir(parents=True, exist_ok=True)
            lines.insert(0, self._header())
        with self._file.open("a", encoding="ascii") as file:
            file.writelines(json.dumps(each) + "\n" for each in lines)

    def _sizes(self, files: Iterable[str]) -> dict[str, int]:
        paths = {name: self.output / name for name in files}
        return {name: path.stat().st_size for name, path in paths.items() if path.is_file()}

    # Reading.

    def has_stopped_before(self) -> bool:
        return bool(self._unfinished())

    def earlier(self, overwrite: bool) -> Earlier:
        """Read the folder's parts. Results of other settings are refused, or with `overwrite` made again."""
        parts = [part for path in sorted(self._file.parent.glob("[!.]*.jsonl")) if (part := _read_part(path))]
        own = [part for part in parts if part.settings == self.settings]
        for part in parts:
            is_in_the_way = any(self._is_current(step) for step in part.steps if step.inputs)
            if part.settings != self.settings and is_in_the_way:
                if not overwrite:
                    raise self._other_settings(part)
                self.forget()
                return Earlier()
        claimed = frozenset(name for part in own for name in part.claimed)
        for part in (each for each in own if each.listing == self.listing):
            self._remove_partial_files(part)
            names = {name for step in part.steps for name in step.inputs}
            if part.is_finished and names == self.items.keys() and all(map(self._is_current, part.steps)):
                self._remove_unfinished()  # the kill may have come just before this
                return Earlier(part.steps, {}, claimed, is_finished=True)
        return self._reusable((step for part in own for step in part.steps), claimed)

    def _reusable(self, noted: Iterable[Step], claimed: frozenset[str]) -> Earlier:
        steps: list[Step] = []
        done: set[str] = set()
        records: dict[str, Any] = {}
        for step in noted:
            is_needed = step.inputs and done.isdisjoint(step.inputs) and self._is_current(step)
            if is_needed and (decoded := _decoded(step.records)) is not None:
                steps.append(step)
                done.update(step.inputs)
                records |= decoded
        return Earlier(steps, records, claimed)

    def _is_current(self, step: Step) -> bool:
        """Whether its inputs and its files are as they were. A power cut can leave a file short."""
        has_inputs = all(
            name in self.items and _stamp(self.items[name]) == was for name, was in step.inputs.items()
        )
        return has_inputs and self._sizes(step.files) == step.files

    def _remove_partial_files(self, part: Part) -> None:
        whole = {name for step in part.steps for name in step.files}
        for name in (part.claimed - whole) | {f"{FOLDER}/{self._final.name}"}:
            path = self.output / name
            if path.resolve().is_relative_to(self.output.resolve()):
                for partial in partial_files_of(path):
                    partial.unlink()

    def _other_settings(self, part: Part) -> UserError:
        keys = sorted(
            key
            for key in part.settings.keys() | self.settings.keys()
            if part.settings.get(key) != self.settings.get(key)
        )
        return UserError(
            f"output: {self.output} holds results that were made with another {', '.join(keys)}, so resume=auto "
            "would mix the two. Choose another folder, or add overwrite=true to make them all again."
        )


def _stamp(item: Item) -> str:
    stats = (file.stat() for file in item.files)
    return " ".join(f"{each.st_size}:{each.st_mtime_ns}" for each in stats)


def _encoded(records: Mapping[str, Any]) -> str | None:
    if not records:
        return ""
    try:
        torch.save(dict(records), buffer := io.BytesIO())
    except (pickle.PickleError, AttributeError, TypeError):
        return None
    return base64.b64encode(buffer.getvalue()).decode()


def _decoded(text: str | None) -> dict[str, Any] | None:
    """Records that only running code could restore give None, so that their inputs are predicted again."""
    if not text:
        return None if text is None else {}
    with contextlib.suppress(pickle.PickleError, RuntimeError, ValueError, EOFError):
        return dict(torch.load(io.BytesIO(base64.b64decode(text)), weights_only=True))
    return None


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file, contextlib.suppress(ValueError):  # a kill may have cut the last line short
        yield from map(json.loads, file)


def _read_part(path: Path) -> Part | None:
    lines = _lines(path)
    if (header := next(lines, None)) is None:
        return None
    part = Part(header["settings"], header["listing"])
    for line in lines:
        if "claim" in line:
            part.claimed.add(line["claim"])
        elif "step" in line:
            part.steps.append(Step(**line["step"]))
            part.claimed.update(part.steps[-1].files)
        else:
            part.is_finished = True
    return part
