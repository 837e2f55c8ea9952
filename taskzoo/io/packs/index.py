"""The index of a pack: arrays that say where each member lies. It is built once, and kept in the cache."""

import bisect
import contextlib
import functools
import hashlib
import os
import weakref
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from taskzoo.errors import DataError, UserError
from taskzoo.io.cache import Copy, cache_folder, private_folder
from taskzoo.io.digests import digest_of
from taskzoo.io.files import atomic_write, unreadable
from taskzoo.io.packs.entries import Entry
from taskzoo.io.packs.lmdb import lmdb_entries
from taskzoo.io.packs.parquet import parquet_entries
from taskzoo.io.packs.tar import tar_entries

FOLDER = "packs"
#: Raised whenever a pack comes to give other entries, so that older indexes are built again.
FORMAT = 1
OPEN_FILES = 128

#: A file's size, mtime and ctime.
Version = tuple[int, int, int]
Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Index:
    """`hashes` are those of the members' names, in rising order. `spans` has each one's start and size in turn.

    They are views of arrays, which are quicker than NumPy for single values.
    """

    #: The file that holds the bytes: the pack itself, or its flat copy.
    store: str
    hashes: Sequence[int]
    spans: Sequence[int]

    @property
    def is_lmdb(self) -> bool:
        return self.store.lower().endswith(".mdb")

    def find(self, name: str) -> tuple[int, int] | None:
        """Return the start and the size of a member."""
        row = bisect.bisect_left(self.hashes, wanted := _hash(name))
        if row == len(self.hashes) or self.hashes[row] != wanted:
            return None
        start, size = self.spans[2 * row], self.spans[2 * row + 1]
        return (start, size) if size >= 0 else None

    def read(self, start: int, size: int) -> bytes:
        if hasattr(os, "pread"):  # it moves no position, so threads and forked workers can share the file
            return os.pread(_opened(self).descriptor, size, start)
        with open(self.store, "rb") as file:
            file.seek(start)
            return file.read(size)


class _OpenFile:
    """Closes itself once no thread reads from it."""

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


@functools.lru_cache(OPEN_FILES)
def _opened(index: Index) -> _OpenFile:
    return _OpenFile(index.store)


def version_of(status: os.stat_result) -> Version:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.lru_cache(2**16)
def index_of(pack: str, version: Version) -> Index:
    """Return what a reader needs, which leaves out the names."""
    store, arrays = _load(pack, version, ("hashes", "spans"))
    return Index(store, arrays["hashes"].data, arrays["spans"].ravel().data)


def sizes_in(pack: Path) -> dict[str, int]:
    """Return the size of each member, by name. It is negative for a link."""
    try:
        _, arrays = _load(str(pack), version_of(pack.stat()), ("names", "spans"))
    except OSError as error:
        raise unreadable(pack, error) from None
    names = arrays["names"].tobytes().decode().split("\n")
    return dict(zip(names, arrays["spans"][:, 1].tolist(), strict=False))


def make_room(packs: Iterable[Path]) -> None:
    """Refuse at once the parquet files whose flat copies the cache could not hold."""
    for folder, inside in groupby(filter(_is_parquet, map(str, packs)), os.path.dirname):
        with _flat_copies(folder, list(inside)):
            pass


def _is_parquet(pack: str) -> bool:
    return pack.lower().endswith(".parquet")


def _prefix(pack: str) -> str:
    return f"{digest_of(os.path.realpath(pack)):016x}"


@contextlib.contextmanager
def _flat_copies(source: str, packs: Sequence[str]) -> Iterator[Path]:
    """Yield the cache's folder for the parquet files in `source`, locked, and with room for `packs`."""
    sizes = {_prefix(pack): os.path.getsize(pack) for pack in packs if os.path.exists(pack)}
    try:
        copy = Copy(f"parquet-{_prefix(source)}")
        with copy.held() as folder:
            present = {file.name.partition(".")[0]: file.stat().st_size for file in folder.glob("*.bytes")}
            if (needed := sum((sizes | present).values())) > copy.usage()[1]:
                copy.reserve(needed, f"Unpacking the parquet files in {source or '.'}", sum(present.values()))
            yield folder
    except OSError as error:
        raise UserError(
            f"{packs[0]} cannot be unpacked into the cache in {cache_folder()} ({error.strerror or error}). "
            "Move the cache with TASKZOO_CACHE_DIR."
        ) from None


def _load(pack: str, version: Version, wanted: Iterable[str]) -> tuple[str, Arrays]:
    """Return the file that holds the bytes, and the index. Of a node's workers, the first to come builds them."""
    if _is_parquet(pack):
        with _flat_copies(os.path.dirname(pack), [pack]) as folder:
            return _kept_in(folder, pack, version, wanted)
    try:
        folder = private_folder(FOLDER)
        lock = FileLock(folder / f".{_prefix(pack)}.lock").acquire()
    except OSError:  # there is no cache
        return pack, _build(pack, None)
    with lock:
        return _kept_in(folder, pack, version, wanted)


def _kept_in(folder: Path, pack: str, version: Version, wanted: Iterable[str]) -> tuple[str, Arrays]:
    file = folder / f"{_prefix(pack)}.{digest_of(version, FORMAT):016x}.npz"
    flat = file.with_suffix(".bytes") if _is_parquet(pack) else None
    store = str(flat or pack)
    if not (arrays := _read(file, store, wanted)):
        for outdated in folder.glob(f"{_prefix(pack)}.*"):
            outdated.unlink(missing_ok=True)
        arrays = _build(pack, flat)
        with contextlib.suppress(OSError), atomic_write(file) as temporary:
            np.savez(temporary, **arrays)  # type: ignore[arg-type]
    return store, arrays


def _read(file: Path, store: str, wanted: Iterable[str]) -> Arrays:
    try:
        with open(file, "rb") as stream, np.load(stream) as arrays:
            return {name: arrays[name] for name in wanted} if os.path.exists(store) else {}
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
        return {}


def _build(pack: str, flat: Path | None) -> Arrays:
    entries: list[Entry]
    if flat is None:
        entries = list((lmdb_entries if pack.lower().endswith(".mdb") else tar_entries)(pack))
    else:
        with atomic_write(flat) as temporary, temporary.open("wb") as file:
            entries = list(parquet_entries(pack, file))
    if repeated := [name for name, count in Counter(each.name for each in entries).items() if count > 1]:
        raise DataError(
            f"{pack} holds {repeated[0]} more than once. Write it again, with a key for each sample."
        )
    hashes = np.array([_hash(entry.name) for entry in entries], np.uint64)
    order = hashes.argsort()
    return {
        "hashes": hashes[order],
        "spans": np.array([entry[1:] for entry in entries], np.int64).reshape(-1, 2)[order],
        "names": np.frombuffer("\n".join(entries[row].name for row in order).encode(), np.uint8),
    }


def _hash(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest())
