"""Where `predict` writes, and the object that writes there."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from taskzoo.errors import UserError


class OutputFolder:
    """Hands out paths for new files, and never one that would destroy an input or an earlier result."""

    def __init__(self, root: Path, overwrite: bool = False, inputs: Iterable[Path] = ()) -> None:
        self.root = root
        self.overwrite = overwrite
        self._inputs = {file.resolve() for file in inputs}

    def path(self, relative: str) -> Path:
        """Return `relative` inside the folder, with its parents made."""
        path = self.root / relative
        if path.exists():
            if path.resolve() in self._inputs:
                raise UserError(f"output: {path} is one of the inputs. Choose another output folder.")
            if not self.overwrite:
                raise UserError(f"output: {path} exists. Choose another folder, or add overwrite=true.")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


class Writer:
    """Writes a task's natural files. Every rank has one."""

    #: Files that `finish` writes; they are checked before any work is done.
    shared_files: ClassVar[tuple[str, ...]] = ()

    def __init__(self, folder: OutputFolder) -> None:
        self.folder = folder

    def add(self, batch: Any, prediction: Any) -> Sequence[Any] | None:
        """Write each sample's own files. Return one small record per sample if `finish` needs any."""
        raise NotImplementedError

    def finish(self, records: list[Any]) -> None:
        """Write the shared files from all ranks' records, which come in input order. Rank zero only."""
