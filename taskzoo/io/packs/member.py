"""A path that runs through a pack, as `shard-0.tar/cat/1.png` does."""

import errno
import io
import os
import re
import stat
from pathlib import Path
from typing import IO, Any, NamedTuple

from taskzoo.io.kinds import PACK_NAME
from taskzoo.io.packs.index import Index, index_of, version_of
from taskzoo.io.packs.lmdb import read_value

#: A larger member is read only as far as its reader asks, which for a header is little.
READ_WHOLE_BYTES = 2**18
_THROUGH_PACK = re.compile(rf"(?:{PACK_NAME})(?={re.escape(os.sep)})", re.IGNORECASE)


class _Found(NamedTuple):
    pack: Index
    name: str
    start: int
    size: int
    status: os.stat_result  # of the pack


class Member(type(Path())):  # type: ignore[misc]  # Path itself has no subclasses before Python 3.12
    """Opens through the pack's index. The system finds nothing under this path, since the pack is no folder.

    Paths made from it, as by `with_suffix`, find the pack's other members, and real files outside the pack.
    """

    #: Where a listed member would lie if its pack were unpacked. It gives the sample its name.
    unpacked = ""

    def _find(self) -> _Found | None:
        """Return None for a path that runs through no pack."""
        path = str(self)
        for match in _THROUGH_PACK.finditer(path):
            pack, name = path[: match.end()], path[match.end() + 1 :].replace(os.sep, "/")
            if stat.S_ISREG((status := os.stat(pack)).st_mode):
                index = index_of(pack, version_of(status))
                if span := index.find(name):
                    return _Found(index, name, *span, status)
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return None

    def stat(self, **options: Any) -> os.stat_result:
        """A member has its own size, and the times of its pack."""
        if (found := self._find()) is None:
            return os.stat(self, **options)
        times = ("st_mtime", "st_mtime_ns", "st_ctime", "st_ctime_ns")
        values = (*found.status[:6], found.size, *found.status[7:])
        return os.stat_result(values, {name: getattr(found.status, name) for name in times})

    def exists(self, **_: Any) -> bool:
        try:
            return self._find() is not None or os.path.exists(self)
        except OSError:
            return False

    def is_file(self, **_: Any) -> bool:
        return self.exists() and not os.path.isdir(self)

    def open(self, mode: str = "r", *args: Any, **options: Any) -> IO[Any]:
        if mode != "rb" or (found := self._find()) is None:
            return Path(self).open(mode, *args, **options)
        if found.pack.is_lmdb:
            return io.BytesIO(read_value(found.pack.store, found.status, found.name))
        if found.size <= READ_WHOLE_BYTES:
            return io.BytesIO(found.pack.read(found.start, found.size))
        return io.BufferedReader(_Window(found))

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return bytes(file.read())

    def __reduce__(self) -> tuple[Any, ...]:
        return listed_member, (str(self), self.unpacked)


def listed_member(path: str, unpacked: str) -> Member:
    member = Member(path)
    member.unpacked = unpacked
    return member


class _Window(io.RawIOBase):
    """A member as a file of its own."""

    def __init__(self, found: _Found) -> None:
        self.found = found
        self.position = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.found.size)[whence])
        return self.position

    def _take(self, count: int) -> bytes:
        count = max(0, min(count, self.found.size - self.position))
        data = self.found.pack.read(self.found.start + self.position, count) if count else b""
        self.position += len(data)
        return data

    def readall(self) -> bytes:
        return self._take(self.found.size)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)
