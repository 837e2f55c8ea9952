"""Keeps many items in two arrays. A forked worker comes to copy every Python object that it touches, but no array."""

import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

_WINDOW = -12  # raw deflate with a small window, which is quick to set up


@dataclass(frozen=True)
class LazyItems(Sequence[T]):
    """Makes an item from its row whenever it is asked for."""

    make: Callable[[int], T]
    rows: range

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[T]:
        return map(self.make, self.rows)

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> "LazyItems[T]": ...

    def __getitem__(self, index: int | slice) -> "T | LazyItems[T]":
        rows = self.rows[index]
        return LazyItems(self.make, rows) if isinstance(rows, range) else self.make(rows)


def in_arrays(items: Sequence[T]) -> LazyItems[T]:
    """Return the same items, each kept as its difference from the first, which takes about 50 bytes."""
    first = pickle.dumps(items[0])
    data = bytearray()
    starts = np.zeros(len(items) + 1, np.int64)
    for row, item in enumerate(items):
        deflater = zlib.compressobj(wbits=_WINDOW, memLevel=3, zdict=first)
        data += deflater.compress(pickle.dumps(item)) + deflater.flush()
        starts[row + 1] = len(data)
    return LazyItems(partial(_item_at, first, bytes(data), starts), range(len(items)))


def _item_at(first: bytes, data: bytes, starts: NDArray[np.int64], row: int) -> Any:
    start, stop = starts[row : row + 2].tolist()
    return pickle.loads(zlib.decompressobj(_WINDOW, zdict=first).decompress(data[start:stop]))
