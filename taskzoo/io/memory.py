"""Files that exist only in memory, under paths that the image readers and the listings take like any other."""

import contextlib
import io
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_contents: dict[str, bytes] = {}
_folders = itertools.count(1)


class MemoryPath(type(Path())):  # type: ignore[misc]  # Path itself has no subclasses before Python 3.12
    """A path under `in_memory`. Paths made from it, as by `with_stem`, find the other files there."""

    def exists(self, **_: Any) -> bool:
        return str(self) in _contents

    is_file = exists

    def open(self, *_: Any, **__: Any) -> io.BytesIO:
        return io.BytesIO(_contents[str(self)])


@contextlib.contextmanager
def in_memory(files: Mapping[str, bytes]) -> Iterator[Path]:
    """Yield a folder that holds these files by name."""
    folder: Path = MemoryPath(f"/<memory {next(_folders)}>")
    _contents.update({str(folder / name): data for name, data in files.items()})
    try:
        yield folder
    finally:
        for name in files:
            del _contents[str(folder / name)]
