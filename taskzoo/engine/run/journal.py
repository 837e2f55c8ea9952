"""What `predict` has written into a folder, so that a stopped one can go on and replaces only what is its own.

Commands with other inputs may be writing into the same folder meanwhile.
"""

import contextlib
import hashlib
import json
import secrets
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from taskzoo.core.items import Item
from taskzoo.engine.run.journal_inputs import Inputs
from taskzoo.engine.run.journal_parts import FORMAT, Part, Step, digest_of, encoded, read_part
from taskzoo.engine.run.journal_review import Earlier, Review
from taskzoo.errors import UserError
from taskzoo.io.files import atomic_write, file_version, partial_files_of

FOLDER = ".taskzoo-predict"


class Journal:
    """`settings` holds, as plain values, everything that decides the results besides the inputs and `used_by_all`."""

    def __init__(
        self,
        output: Path,
        settings: Mapping[str, Any],
        items: Sequence[Item],
        used_by_all: Iterable[Path] = (),
    ) -> None:
        self.output = output
        self.inputs = Inputs(items, output, used_by_all)
        self.items = self.inputs.items
        self.settings = json.loads(json.dumps(settings, default=str))
        self.listing = hashlib.sha256(json.dumps(list(self.items)).encode()).hexdigest()[:16]
        self._final = output / FOLDER / f"{self.listing}.jsonl"
        self._file = output / FOLDER / f"{self.listing}.{secrets.token_hex(4)}.jsonl"
        #: The paths that were claimed and are not yet written, each with the version of what lay there.
        self._awaited: dict[str, tuple[int, ...]] = {}
        self._lock = threading.RLock()  # the writer's threads claim files and add steps

    def change(self, settings: Mapping[str, Any]) -> None:
        """Before anything is written, replace some of the settings. None removes one."""
        kept = {key: value for key, value in self.settings.items() if key not in settings}
        self.settings = kept | {key: value for key, value in settings.items() if value is not None}

    # Writing.

    def claim(self, relative: str) -> None:
        """Call it before writing a file."""
        with self._lock:
            self.note_written()
            self._append({"claim": relative})
            self._awaited[relative] = self._version(relative)

    def note_written(self) -> None:
        """Note the files that have appeared. Their step may take hours, and be stopped after they were corrected."""
        with self._lock:
            names = [name for name, old in self._awaited.items() if self._version(name) not in ((), old)]
            if names:
                self._append({"written": {name: digest_of(self.output / name) for name in names}})
            for name in names:
                del self._awaited[name]

    def add(self, names: Iterable[str], files: Sequence[str], records: Mapping[str, Any]) -> Step:
        """Call it once these inputs' files are whole."""
        step = self._step(names, files, encoded(records))
        with self._lock:
            self._append({"step": asdict(step)})
            for name in files:
                self._awaited.pop(name, None)
        return step

    def finish(
        self, steps: Iterable[Step], shared_files: Iterable[str], earlier: Earlier | None = None
    ) -> list[str]:
        """Replace all parts of this command with one, which leaves out the records.

        What `earlier` has found outdated, and was not written again, is removed and returned.
        """
        ordered = sorted(steps, key=lambda step: list(step.inputs))
        ordered.append(self._step((), shared_files, None))
        outdated = earlier.outdated if earlier else {}
        current = {name for step in ordered for name in step.files}
        removed = [name for name in outdated if name not in current and self._remove(name, outdated[name])]
        lines = [{"step": asdict(replace(step, records=None) if step.records else step)} for step in ordered]
        with atomic_write(self._final) as temporary, temporary.open("w", encoding="ascii") as file:
            file.writelines(json.dumps(line) + "\n" for line in (self._header(), *lines, {"finished": True}))
        self._awaited.clear()
        self._remove_unfinished()
        return removed

    def _step(self, names: Iterable[str], files: Iterable[str], records: str | None) -> Step:
        paths = {name: path for name in files if (path := self.output / name).is_file()}
        sizes = {name: path.stat().st_size for name, path in paths.items()}
        digests = {name: digest_of(path) for name, path in paths.items()}
        return self.inputs.noted_in(Step(dict.fromkeys(names, ""), sizes, records, digests))

    def _version(self, relative: str) -> tuple[int, ...]:
        return file_version(path) if (path := self.output / relative).is_file() else ()

    def _remove(self, relative: str, digest: str) -> bool:
        """Remove a file, unless it has been changed while this command ran."""
        if not (path := self.output / relative).is_file() or digest_of(path) != digest:
            return False
        path.unlink()
        with contextlib.suppress(OSError):  # it holds other files
            path.parent.rmdir()
        return True

    def _unfinished(self) -> list[Path]:
        return list(self._final.parent.glob(f"{self.listing}.*.jsonl"))

    def _remove_unfinished(self) -> None:
        for path in self._unfinished():
            path.unlink()

    def _header(self) -> dict[str, Any]:
        return {"settings": self.settings, "listing": self.listing, "format": FORMAT}

    def _append(self, line: Mapping[str, Any]) -> None:
        lines = [line]
        if not self._file.exists():
            self._file.parent.mkdir(parents=True, exist_ok=True)
            lines.insert(0, self._header())
        with self._file.open("a", encoding="ascii") as file:
            file.writelines(json.dumps(each) + "\n" for each in lines)

    # Reading.

    def has_stopped_before(self) -> bool:
        return bool(self._unfinished())

    def recorded(self, keys: Sequence[str]) -> dict[str, Any] | None:
        """Return those of `keys` that an earlier command on these inputs has set, if it differs in no others."""
        alike = [part for part in self._parts() if set(self._other_keys(part)) <= set(keys)]
        own = [part for part in alike if any(self.items.keys() & step.inputs for step in part.steps)]
        found = own or [part for part in alike if part.listing == self.listing]
        return {key: value for key, value in found[0].settings.items() if key in keys} if found else None

    def begin_again(self) -> Earlier:
        """Drop what earlier commands on these inputs have noted, as their files are to be replaced."""
        own = [part for part in self._parts() if not self._other_keys(part)]
        outdated = Review(self.output, own, self.inputs, overwrite=True).outdated(own)
        self._final.unlink(missing_ok=True)
        self._remove_unfinished()
        return Earlier(outdated=outdated)

    def earlier(self, overwrite: bool) -> Earlier:
        """Read the folder's parts. Results of other settings are refused, or with `overwrite` made again."""
        parts = self._parts()
        review = Review(self.output, parts, self.inputs, overwrite)
        for part in parts:
            if (keys := self._other_keys(part)) and any(step.inputs for step in review.done_steps(part)):
                if overwrite:
                    return self.begin_again()
                raise UserError(
                    f"output: {self.output} holds results that were made with another {', '.join(keys)}, so "
                    "resume=auto would mix the two. Choose another folder, or add overwrite=true to make all again."
                )
        own = [part for part in parts if not self._other_keys(part)]
        for part in (each for each in own if each.listing == self.listing):
            self._remove_partial_files(part)
            names = {name for step in part.steps for name in step.inputs}
            if part.is_finished and names == self.items.keys() and review.done_steps(part) == part.steps:
                self._remove_unfinished()  # the kill may have come just before this
                return Earlier(part.steps, is_finished=True)
        return review.to_go_on(own)

    def _parts(self) -> list[Part]:
        paths = sorted(self._file.parent.glob("[!.]*.jsonl"))
        return [part for path in paths if (part := read_part(path, self.output))]

    def _other_keys(self, part: Part) -> list[str]:
        """Return the settings in which `part` differs. In an earlier format, tasks and models had other keys."""
        ours, theirs = self.settings, part.settings
        keys = ours.keys() | theirs.keys()
        if part.format != FORMAT:
            keys = {key for key in keys if "." not in key or (key in ours and key in theirs)}
        return sorted(key for key in keys if ours.get(key) != theirs.get(key))

    def _remove_partial_files(self, part: Part) -> None:
        for name in (*part.loose, f"{FOLDER}/{self._final.name}"):
            path = self.output / name
            if path.resolve().is_relative_to(self.output.resolve()):
                for partial in partial_files_of(path):
                    partial.unlink()
