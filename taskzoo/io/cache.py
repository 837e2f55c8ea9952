"""Keeps decoded arrays on disk, so that taking a crop costs a few pages instead of a whole decode."""

import contextlib
import functools
import hashlib
import json
import logging
import math
import mmap
import os
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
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
SUFFIX = ".array"


@dataclass
class _Allowance:
    """What this process may write before it counts the folder again, which other processes also fill."""

    size: float = 0
    retry_at: float = 0
    has_warned: bool = False


_allowances: dict[str, _Allowance] = {}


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
            allowance.size = _make_room(folder, size)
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


def _make_room(folder: str, size: int) -> float:
    """Evict what has lain unused longest until `size` fits. Returns how much may be written now."""
    bound = _bound()
    entries = []
    stale = time.time() - IN_USE_SECONDS
    for file in list(os.scandir(folder)):
        with contextlib.suppress(FileNotFoundError):  # another process is evicting too
            status = file.stat()
            if is_partial(file.name) and status.st_mtime < stale:
                os.unlink(file.path)
            elif file.name.endswith(SUFFIX):
                entries.append((status.st_mtime, status.st_size, file.path))
    under_bound = bound - sum(entry_size for _, entry_size, _ in entries)
    on_disk = shutil.disk_usage(folder).free - FREE_BYTES_KEPT
    room = min(under_bound, on_disk)
    wanted = max(size, bound / 100)
    for used_at, entry_size, path in sorted(entries):
        if room >= wanted or used_at > stale or size > bound:
            break
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        room += entry_size
    if room < size:
        raise OSError(
            "the disk is nearly full" if on_disk < under_bound else f"{bound / 10**9:g} GB are used"
        )
    return max(size, min(wanted, room / 16))
