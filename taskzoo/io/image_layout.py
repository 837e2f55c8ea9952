"""What an image's header says, and access to the few bytes that say it."""

from dataclasses import dataclass
from typing import IO, Any

import numpy as np

UINT8, UINT16, FLOAT32 = np.dtype(np.uint8), np.dtype(np.uint16), np.dtype(np.float32)
HEAD_BYTES = 8192


class BadImage(Exception):
    """Why an image cannot be used. The caller adds the file's name."""


class CutOff(BadImage):
    def __init__(self) -> None:
        super().__init__("the file is cut off. Download or copy it again")


@dataclass(slots=True)
class Layout:
    """An image as it is stored, before any rotation."""

    format: str
    height: int
    width: int
    channels: int
    dtype: np.dtype[Any] = UINT8
    has_alpha: bool = False
    orientation: int = 1
    #: `palette`, `CMYK` or `1 bit` where reading converts from one of these.
    stored_as: str | None = None
    #: The grey value that a PNG declares transparent.
    transparent_grey: int | None = None
    #: The value that stands for white in a PPM.
    white: int | None = None
    #: Set rather than raised, so that an absurd size is reported as that.
    is_cut_off: bool = False


class Source:
    """Reads parts of a file on request. A small file takes one read."""

    __slots__ = ("file", "head", "size")

    def __init__(self, head: bytes, size: int | None = None, file: IO[bytes] | None = None) -> None:
        self.head, self.size, self.file = head, len(head) if size is None else size, file

    def at(self, offset: int, count: int) -> bytes:
        """Return exactly `count` bytes from `offset`."""
        end = offset + count
        if offset < 0 or end > self.size:
            raise CutOff
        if end <= len(self.head) or self.file is None:
            return self.head[offset:end]
        self.file.seek(offset)
        return self.file.read(count)

    def tail(self, count: int, after: int = 0) -> bytes:
        """Return up to the last `count` bytes, none of them before the offset `after`."""
        start = min(max(self.size - count, after), self.size)
        return self.at(start, self.size - start)

    def holds(self, needle: bytes, after: int) -> bool:
        """Tell whether `needle` occurs from the offset `after` on, looking at the end first."""
        if needle in self.tail(64, after):
            return True
        step = 2**20
        starts = range(after, self.size, step)
        return any(needle in self.at(start, min(step + len(needle), self.size - start)) for start in starts)


def is_grey_palette(palette: bytes, stride: int) -> bool:
    """Tell whether every entry of a palette with `stride` bytes per colour is a grey."""
    return palette[0::stride] == palette[1::stride] == palette[2::stride]
