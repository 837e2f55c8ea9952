"""Tells whether the inputs that a journal names are those of the present `predict`, and whether they have changed."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from enum import Enum, auto
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from taskzoo.core.items import Item
from taskzoo.engine.run.journal_parts import Part, Step, digest_of


class Standing(Enum):
    """What has become of an input since it was predicted."""

    SAME = auto()
    CHANGED = auto()  # also a part of a file that is no longer there, since the file has changed
    ABSENT = auto()  # it is not among the inputs now
    FOREIGN = auto()  # another file has its name


class Inputs:
    """The items of one command. `used_by_all` are further files that decide each one's result."""

    def __init__(self, items: Sequence[Item], output: Path, used_by_all: Iterable[Path] = ()) -> None:
        self.items = {item.name: item for item in items}
        self._output = os.path.realpath(output)
        self._shared = [digest_of(file) for file in used_by_all]

    def noted_in(self, step: Step) -> Step:
        """Return `step` with all that is known of its inputs."""
        items = {name: self.items[name] for name in step.inputs}
        return replace(
            step,
            inputs={name: _stamp(item.files) for name, item in items.items()},
            places={name: self.places_of(name) for name in items},
            details={name: self._details(item) for name, item in items.items()},
        )

    def places_of(self, name: str) -> list[str]:
        """Return the way from the output folder to an input's files, which holds when both are moved together."""
        return [self._place(file) for file in self.items[name].files]

    def standings(self, part: Part) -> list[set[Standing]]:
        """Return those of each step's inputs. The shared files' step has those of all."""
        found = [{self._standing(step, name) for name in step.inputs} for step in part.steps]
        if part.format == 1 and not any(Standing.SAME in each for each in found):
            # Without places, only an input that is as it was shows that the folder is the same one.
            found = [{Standing.FOREIGN if one is Standing.CHANGED else one for one in each} for each in found]
        of_all = {one for each in found for one in each}
        return [each or of_all for each in found]

    def _standing(self, step: Step, name: str) -> Standing:
        places = step.places.get(name, [])
        gone = [place for place in places if place not in self._files]
        if (item := self.items.get(name)) is None:
            is_rewritten = (
                places and not gone and _stamp(map(self._files.__getitem__, places)) != step.inputs[name]
            )
            return Standing.CHANGED if is_rewritten else Standing.ABSENT
        has_stamp = _stamp(item.files) == step.inputs[name]
        if any(os.path.exists(os.path.join(self._output, place)) for place in gone):
            return Standing.FOREIGN
        if gone and places[0] in gone and not has_stamp:  # with the same stamp, it has only been moved
            return Standing.FOREIGN
        has_places = bool(gone) or name not in step.places or places == self.places_of(name)
        has_details = step.details.get(name) in (None, self._details(item))
        return Standing.SAME if has_stamp and has_places and has_details else Standing.CHANGED

    @cached_property
    def _files(self) -> dict[str, Path]:
        return {
            self._place(file): file for file in {file for item in self.items.values() for file in item.files}
        }

    def _place(self, file: Path) -> str:
        real = os.path.realpath(file)
        try:
            return os.path.relpath(real, self._output).replace(os.sep, "/")
        except ValueError:  # on another Windows drive
            return real

    def _details(self, item: Item) -> str:
        """Digest what a task's own kind of item adds, such as a box or a spacing from a table."""
        added = [getattr(item, each.name) for each in fields(item)[len(fields(Item)) :]]
        return hashlib.sha256(json.dumps(_plain([added, self._shared])).encode()).hexdigest()[:16]


def _stamp(files: Iterable[Path]) -> str:
    return " ".join(f"{each.st_size}:{each.st_mtime_ns}" for each in (file.stat() for file in files))


def _plain(value: Any) -> Any:
    """Return any value as one that JSON takes, and that is the same in every process."""
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, PurePath):
        return value.name  # its folder may move
    return value.tolist() if hasattr(value, "tolist") else repr(value)
