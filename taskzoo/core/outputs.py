"""Where `predict` writes, and the object that writes there."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from taskzoo.errors import UserError


class OutputFolder:
    """Hands out paths for new files, and never one that would destroy an input or an earlier result."""

    def __init__(self, root: Path, overwrite: bool = False, inputs: Iterable[Path] = ()) -> None:
        self.root = root
        self.overwrite = overwrite
        #: Says whether a file is just as an earlier command of this kind left it, and so may be written again.
        self.is_replaceable: Callable[[str], bool] = lambda relative: False
        #: Is told each path before it is handed out.
        self.on_claim: Callable[[str], None] = lambda relative: None
        self.advice = "Choose another folder, or add overwrite=true."
        self._inputs = {file.resolve() for file in inputs}
        self._handed_out: set[str] = set()

    def check(self, relative: str) -> None:
        """Refuse a path that may not be written."""
        path = self.root / relative
        if not os.path.lexists(path):
            return
        if path.resolve() in self._inputs:
            raise UserError(f"output: {path} is one of the inputs. Choose another output folder.")
        if relative in self._handed_out:
            raise UserError(f"output: two results would both be saved as {path}. Rename one of their inputs.")
        if not (self.overwrite or self.is_replaceable(relative)):
            raise UserError(f"output: {path} exists. {self.advice}")

    def path(self, relative: str) -> Path:
        """Return `relative` inside the folder, with its parents made."""
        self.check(relative)
        path = self.root / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        self._handed_out.add(relative)
        self.on_claim(relative)
        return path


class Writer:
    """Writes a task's natural files. Every rank has one."""

    #: Files that `finish` writes; they are checked before any work is done.
    shared_files: ClassVar[tuple[str, ...]] = ()

    def __init__(self, folder: OutputFolder) -> None:
        self.folder = folder

    def add(self, batch: Any, prediction: Any) -> Sequence[Any] | None:
        """Write each sample's own files. Return one small record per sample if `finish` needs any.

        Make records of plain values and tensors. `resume=auto` cannot read others back, and repeats their samples.
        """
        raise NotImplementedError

    def finish(self, records: list[Any]) -> None:
        """Write the shared files from all ranks' records, which come in input order. Rank zero only."""
