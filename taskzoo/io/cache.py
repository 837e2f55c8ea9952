"""Keeps decoded arrays, so that a crop costs a few pages instead of a decode, and copies of whole data sets."""

import contextlib
import functools
import hashlib
import json
import logging
import math
import mmap
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout
from numpy.typing import NDArray

from taskzoo.errors import UserError
from taskzoo.io.files import atomic_write, is_partial, unreadable

log = logging.getLogger(__name__)

DEFAULT_GIGABYTES = 50
FREE_BYTES_KEPT = 2 * 10**9  # so that the cache never takes the room that checkpoints need
#: Entries used this recently stay. Evicting them would make data larger than the cache miss every time.
IN_USE_SECONDS = 3600
RECOUNT_SECONDS = 600
HEADER_BYTES = 256
SMALL_BYTES = 2**16  # an entry up to this size is read whole, and a larger one is mapped
ARRAYS = "arrays"
COPIES = "copies"
SUFFIX = ".array"


@dataclass
class _Allowance:
    """What this process may write before it counts the folder again, which other processes also fill."""

    size: float = 0
    retry_at: float = 0
    has_warned: bool = False


_allowances: dict[str, _Allowance] = {}
#: By the folder of a copy, the lock that shows other processes that this one reads it.
_readings: dict[Path, BaseFileLock] = {}


def cache_folder() -> Path:
    """Return TASKZOO_CACHE_DIR, or else `taskzoo` in the user's cache folder."""
    return Path(_folder())


def _folder() -> str:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.join("~", ".cache")
    return os.path.expanduser(os.environ.get("TASKZOO_CACHE_DIR") or os.path.join(base, "taskzoo"))


def private_folder(name: str) -> Path:
    """Return the cache's folder `name`, which only this user can open. OSError means that there can be none."""
    return Path(_private(_folder(), name))


def _private(cache: str, name: str) -> str:
    # An existing `cache` keeps its mode, as it may be a disk that others use too.
    os.makedirs(cache, mode=0o700, exist_ok=True)
    folder = os.path.join(cache, name)
    if os.path.isdir(folder) and hasattr(os, "getuid") and os.stat(folder).st_uid != os.getuid():
        folder += f"-{os.getuid()}"
    os.makedirs(folder, mode=0o700, exist_ok=True)
    if os.stat(folder).st_mode & 0o077:
        os.chmod(folder, 0o700)
    return folder


@functools.cache
def _arrays_in(cache: str) -> str:
    """Close the folder before its first use, also where this process will only read."""
    try:
        return _private(cache, ARRAYS)
    except OSError:  # `_store` reports it
        return os.path.join(cache, ARRAYS)


def cached_array(files: Sequence[Path], tag: str, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """Return `compute()` read-only, from the cache while `files` are unchanged.

    `tag` must tell apart everything else that the result depends on. The array holds its file open, so
    copy what you need and let it go.
    """
    folder = _arrays_in(_folder())
    key = _key(files, tag)
    entry = os.path.join(folder, key + SUFFIX)
    if (array := _read(entry)) is not None:
        return array
    array = np.asarray(compute(), order="C").view()
    array.flags.writeable = False
    if _key(files, tag) == key:
        _store(folder, entry, array)
    return array


def find_array(files: Sequence[Path], tag: str) -> NDArray[Any] | None:
    """Return what `cached_array` has kept for these arguments, or None."""
    return _read(os.path.join(_arrays_in(_folder()), _key(files, tag) + SUFFIX))


def _key(files: Sequence[Path], tag: str) -> str:
    facts: list[object] = [tag]
    for file in files:
        try:
            status = file.stat()
        except OSError as error:
            raise unreadable(file, error) from None
        # ctime also catches a replacement that keeps the size and the modification time, as `cp -p` does.
        facts += [os.path.abspath(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return hashlib.blake2b(ascii(facts).encode(), digest_size=16).hexdigest()


def _read(entry: str) -> NDArray[Any] | None:
    # Nothing stays open or mapped between calls, which bounds open files and resident memory.
    try:
        with open(entry, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            is_small = status.st_size <= SMALL_BYTES
            data = file.readall() if is_small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        dtype, shape = json.loads(data[:HEADER_BYTES])
        array: NDArray[Any] = np.frombuffer(data, dtype, offset=HEADER_BYTES).reshape(shape)
    except (OSError, ValueError, TypeError):
        return None
    if time.time() - status.st_mtime > RECOUNT_SECONDS:
        with contextlib.suppress(OSError):
            os.utime(entry)  # marks it as in use, since the oldest entries are evicted first
    return array


def _store(folder: str, entry: str, array: NDArray[Any]) -> None:
    allowance = _allowances.setdefault(folder, _Allowance())
    if time.monotonic() < allowance.retry_at:
        return
    size = HEADER_BYTES + array.nbytes
    try:
        private_folder(ARRAYS)  # it may have been deleted meanwhile
        if size > allowance.size:
            allowance.size = _allowance_for(size)
        allowance.size -= size
        with atomic_write(entry) as temporary, temporary.open("wb") as file:
            with contextlib.suppress(OSError):  # not every file system has modes
                temporary.chmod(0o600)
            file.write(json.dumps([array.dtype.str, array.shape]).encode().ljust(HEADER_BYTES))
            file.write(array.reshape(-1).view(np.uint8).data)
    except OSError as error:
        allowance.retry_at = time.monotonic() + RECOUNT_SECONDS
        if not allowance.has_warned:
            allowance.has_warned = True
            log.warning(
                "The cache in %s takes no more (%s). Going on without it for further files, which is slower. "
                "TASKZOO_CACHE_DIR moves it and TASKZOO_CACHE_GB sets its size.",
                *(folder, error.strerror or error),
            )


def _bound() -> float:
    text = os.environ.get("TASKZOO_CACHE_GB") or str(DEFAULT_GIGABYTES)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 10**9
    raise UserError(f"TASKZOO_CACHE_GB={text} must be a number of gigabytes, such as {DEFAULT_GIGABYTES}.")


def _allowance_for(size: int) -> float:
    """Make room for an array, and return how much may be written now."""
    bound = _bound()
    wanted = max(size, bound / 100)
    room = _make_room(0 if size > bound else wanted, evicts_recent_copies=False)
    if min(room.under_bound, room.on_disk) < size:
        is_disk = room.on_disk < room.under_bound
        raise OSError("the disk is nearly full" if is_disk else f"{bound / 10**9:g} GB are used")
    return max(size, min(wanted, room.under_bound / 16, room.on_disk / 16))


class _Room(NamedTuple):
    under_bound: float
    on_disk: float


def _make_room(wanted: float, evicts_recent_copies: bool, reserved: int = 0) -> _Room:
    """Evict what has lain unused longest until `wanted` bytes fit, of which `reserved` are counted already."""
    stale = time.time() - IN_USE_SECONDS
    entries: list[tuple[float, int, str | Copy]] = [(*copy.usage(), copy) for copy in Copy.all()]
    folder = private_folder(ARRAYS)
    for file in list(os.scandir(folder)):
        with contextlib.suppress(FileNotFoundError):  # another process is evicting too
            status = file.stat()
            if is_partial(file.name) and status.st_mtime < stale:
                os.unlink(file.path)
            elif file.name.endswith(SUFFIX):
                entries.append((status.st_mtime, status.st_size, file.path))
    under_bound = _bound() + reserved - sum(size for _, size, _ in entries)
    on_disk = shutil.disk_usage(folder).free - FREE_BYTES_KEPT
    freed = 0
    for used_at, size, entry in sorted(entries, key=lambda entry: entry[0]):
        if min(under_bound, on_disk) + freed >= wanted:
            break
        if isinstance(entry, Copy):
            freed += size if (used_at < stale or evicts_recent_copies) and entry.evict() else 0
        elif used_at < stale:
            Path(entry).unlink(missing_ok=True)
            freed += size
    return _Room(under_bound + freed, on_disk + freed)


class Copy:
    """A folder in the cache that a job cannot do without. It is evicted only while no process holds it."""

    def __init__(self, name: str) -> None:
        self._place = private_folder(COPIES) / name
        self._lock_file = self._place.with_name(f"{name}.lock")
        self._size_file = self._place / "size"
        self.folder = self._place / "files"

    @classmethod
    def all(cls) -> list["Copy"]:
        return [cls(each.name) for each in private_folder(COPIES).iterdir() if each.is_dir()]

    @contextlib.contextmanager
    def held(self) -> Iterator[Path]:
        """Yield the folder, which no other process writes inside this block. It stays until this process ends."""
        with FileLock(self._lock_file):
            self.folder.mkdir(parents=True, exist_ok=True)
            if self._place not in _readings:
                reading = FileLock(self._place / f"{secrets.token_hex(8)}.reader", thread_local=False)
                reading.acquire()
                _readings[self._place] = reading
            self._size_file.touch()
            yield self.folder

    def reserve(self, size: int, what: str, present: int = 0) -> None:
        """Inside `held`: make room for `size` bytes in all, of which `present` are there, or refuse `what`."""
        _check_fits(size, 0, what)
        self._size_file.write_text(str(size))  # first, so that jobs which start together count each other
        try:
            room = _make_room(size - present, evicts_recent_copies=True, reserved=size - present)
            if room.under_bound < size - present:  # arrays that are in use give way later
                _check_fits(size, sum(copy.usage()[1] for copy in Copy.all()) - size, what)
            if size > present and room.on_disk < size - present:
                raise UserError(
                    f"{what} needs {_gigabytes(size - present)} more in the cache, but the disk of {_folder()} "
                    f"has only {_gigabytes(max(0, room.on_disk))} to spare. Set TASKZOO_CACHE_DIR to a larger disk."
                )
        except UserError:
            self._size_file.write_text(str(present))
            raise

    def usage(self) -> tuple[float, int]:
        """Return when it was last opened, and the bytes that are reserved for it."""
        try:
            return self._size_file.stat().st_mtime, int(self._size_file.read_text() or 0)
        except (OSError, ValueError):
            return 0, 0

    def is_read_by_others(self) -> bool:
        own = _readings.get(self._place)
        for file in self._place.glob("*.reader"):
            if own is None or file.name != Path(own.lock_file).name:
                try:
                    FileLock(file).acquire(timeout=0).lock.release()
                except Timeout:
                    return True
                file.unlink(missing_ok=True)  # its process has ended
        return False

    def evict(self) -> bool:
        if self._place in _readings:
            return False
        with contextlib.suppress(Timeout), FileLock(self._lock_file, timeout=0):
            if not self.is_read_by_others():
                shutil.rmtree(self.folder, ignore_errors=True)  # before the size, in case of a kill
                shutil.rmtree(self._place, ignore_errors=True)
                return True
        return False


def _check_fits(size: int, others: int, what: str) -> None:
    if size + others > (bound := _bound()):
        used = f", of which other data in use takes {_gigabytes(others)}" if others else ""
        raise UserError(
            f"{what} needs {_gigabytes(size)} in the cache, which holds {_gigabytes(bound)}{used}. Set "
            f"TASKZOO_CACHE_GB={math.ceil((size + others) / 10**9)} or more, and TASKZOO_CACHE_DIR to a disk with "
            "that much room."
        )


def _gigabytes(size: float) -> str:
    return f"{size / 10**9:,.0f} GB" if size >= 10**11 else f"{size / 10**9:.3g} GB"
