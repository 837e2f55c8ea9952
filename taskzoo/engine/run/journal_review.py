"""Sorts the results in `predict`'s folder into what is done, what may be replaced, and what is outdated."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from taskzoo.engine.run.journal_inputs import Inputs, Standing
from taskzoo.engine.run.journal_parts import Part, Step, decoded, digest_of
from taskzoo.errors import UserError
from taskzoo.io.kinds import some


@dataclass(frozen=True)
class Earlier:
    """What earlier commands with these settings have left. Files are given with their digests."""

    steps: list[Step] = field(default_factory=list)  # those that need no repeating
    records: dict[str, Any] = field(default_factory=dict)  # by input name
    #: Results of these inputs that nobody has changed, and so may be written again.
    replaceable: dict[str, str] = field(default_factory=dict)
    #: Those of them that show an input as it no longer is. They go, unless they are written again.
    outdated: dict[str, str] = field(default_factory=dict)
    is_finished: bool = False

    @property
    def names(self) -> frozenset[str]:
        return frozenset(name for step in self.steps for name in step.inputs)

    def may_replace(self, output: Path, name: str) -> bool:
        """The file is read once more, as it may have been corrected while this command ran."""
        return name in self.replaceable and digest_of(output / name) == self.replaceable[name]

    def resized(self, output: Path) -> list[str]:
        """Return the files of `steps` that have plainly been changed."""
        sizes = (each for step in self.steps for each in step.files.items())
        return [name for name, size in sizes if (output / name).stat().st_size != size]


class Written(NamedTuple):
    """Files that were written together, and what has become of their inputs."""

    digests: Mapping[str, str]
    standings: set[Standing]
    is_shared: bool = False
    is_wanted: bool = True  # whether this command would write them

    @property
    def is_of_these_inputs(self) -> bool:
        """A table would lose the rows of an absent input, whereas that input's own files are simply left alone."""
        if Standing.FOREIGN in self.standings or self.standings == {Standing.ABSENT}:
            return False
        return not (self.is_shared and Standing.ABSENT in self.standings)

    @property
    def is_outdated(self) -> bool:
        return self.standings - {Standing.SAME} == {Standing.CHANGED}


class Review:
    """One look at the folder `output`, whose journal has `parts`."""

    def __init__(self, output: Path, parts: Sequence[Part], inputs: Inputs, overwrite: bool) -> None:
        self.output = output
        self.inputs = inputs
        self.overwrite = overwrite
        self._digest = cache(lambda name: digest_of(output / name))
        self._standings = {id(part): inputs.standings(part) for part in parts}
        self._noted: dict[str, set[str]] = defaultdict(set)
        for written in self._written(parts):
            for name, digest in written.digests.items():
                self._noted[name].add(digest)

    def done_steps(self, part: Part) -> list[Step]:
        """Return the steps whose inputs are as they were, and whose files are there."""
        return [
            step
            for step, standings in zip(part.steps, self._standings[id(part)], strict=True)
            if standings <= {Standing.SAME} and all(self._is_there(name, step) for name in step.files)
        ]

    def to_go_on(self, parts: Sequence[Part]) -> Earlier:
        """Return what can be used of `parts`. Stop if the rest would replace a file that must stay."""
        steps, records = self._reusable(parts)
        held = {name for step in steps for name in step.files}
        written = list(self._written(parts))
        own = [each for each in written if each.is_of_these_inputs]
        replaceable = self._untouched(own, held)
        if not self.overwrite:
            foreign = [each for each in written if Standing.FOREIGN in each.standings]
            self._refuse(foreign, held | replaceable.keys(), "results for other inputs of the same names")
            wanted = [each for each in own if each.is_wanted]
            self._refuse(
                wanted, held | replaceable.keys(), "files that were changed after predict wrote them"
            )
        return Earlier(steps, records, replaceable, self.outdated(parts, held))

    def outdated(self, parts: Sequence[Part], held: Container[str] = ()) -> dict[str, str]:
        return self._untouched([each for each in self._written(parts) if each.is_outdated], held)

    def _written(self, parts: Sequence[Part]) -> Iterator[Written]:
        for part in parts:
            standings = self._standings[id(part)]
            for step, each in zip(part.steps, standings, strict=True):
                is_wanted = not step.inputs or not self.inputs.items.keys().isdisjoint(step.inputs)
                yield Written(step.digests, each, is_shared=not step.inputs, is_wanted=is_wanted)
            of_all = {one for each in standings for one in each}
            yield Written(part.loose, of_all, is_wanted=bool(of_all - {Standing.ABSENT}))

    def _is_there(self, name: str, step: Step) -> bool:
        """A file that the user has changed stands for its step, but not one that a later predict has written."""
        path = self.output / name
        if not path.is_file() or path.stat().st_size == 0 < step.files[name]:  # a power cut can empty a file
            return False
        if self.overwrite:
            return self._digest(name) == step.digests[name]
        others = self._noted[name] - {step.digests[name]}
        return not (others and self._digest(name) in others)

    def _reusable(self, parts: Sequence[Part]) -> tuple[list[Step], dict[str, Any]]:
        steps: list[Step] = []
        done: set[str] = set()
        records: dict[str, Any] = {}
        for step in (step for part in parts for step in self.done_steps(part)):
            if not (step.inputs and done.isdisjoint(step.inputs)) or (found := decoded(step.records)) is None:
                continue
            present = self.inputs.noted_in(step)
            if found and step.places and step.places != present.places:  # a record may say where its input is
                continue
            steps.append(present)
            done.update(step.inputs)
            records |= found
        return steps, records

    def _untouched(self, written: Sequence[Written], held: Container[str]) -> dict[str, str]:
        inside = self.output.resolve()
        return {
            name: self._digest(name)
            for each in written
            for name, digest in each.digests.items()
            if name not in held
            and (path := self.output / name).is_file()
            and path.resolve().is_relative_to(inside)
            and (self._digest(name) == digest or not path.stat().st_size)
        }

    def _refuse(self, written: Sequence[Written], harmless: Container[str], what: str) -> None:
        names = dict.fromkeys(name for each in written for name in each.digests if name not in harmless)
        if in_the_way := [name for name in names if (self.output / name).exists()]:
            raise UserError(
                f"output: {self.output} holds {what}, which resume=auto would replace: {some(in_the_way)}. "
                "Choose another folder, move them away, or add overwrite=true."
            )
