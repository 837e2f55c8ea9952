"""Reads an LMDB whose values are image files, as BasicSR writes it. A member is named by its key and a suffix."""

import os
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote_to_bytes

from taskzoo.errors import DataError, import_extra
from taskzoo.io.packs.entries import CUT_OFF, Entry, image_suffix, safe_name

# The library refuses to open a file twice, also in a forked child. An inherited handle reads correctly.
_handles: dict[tuple[int, int], tuple[tuple[int, ...], Any]] = {}
_opening = threading.Lock()


def lmdb_entries(path: str) -> Iterator[Entry]:
    with _handle(path, os.stat(path)).begin(buffers=True) as transaction:
        for key, value in transaction.cursor():
            if suffix := image_suffix(value):
                name = safe_name(bytes(key).decode(errors="surrogateescape"))
                yield Entry(name + suffix, 0, len(value))


def read_value(path: str, status: os.stat_result, name: str) -> bytes:
    with _handle(path, status).begin() as transaction:
        return bytes(transaction.get(unquote_to_bytes(name.rpartition(".")[0])))


def _handle(path: str, status: os.stat_result) -> Any:
    key, version = (status.st_dev, status.st_ino), (status.st_size, status.st_mtime_ns)
    with _opening:
        known, handle = _handles.pop(key, (None, None))
        if known != version:
            if handle is not None:
                handle.close()
            handle = _open(path, status.st_size)
        _handles[key] = version, handle
    return handle


def _open(path: str, size: int) -> Any:
    lmdb = import_extra("lmdb", "lmdb", f"Reading {os.path.dirname(path)}")
    try:
        handle = lmdb.open(path, subdir=False, readonly=True, lock=False, readahead=False)
    except lmdb.Error as error:
        raise DataError(f"{path}: it cannot be opened as LMDB ({error}). Copy it again.") from None
    # Touching a page beyond the end of the file would kill the process.
    if (handle.info()["last_pgno"] + 1) * handle.stat()["psize"] > size:
        handle.close()
        raise DataError(f"{path}: {CUT_OFF}.")
    return handle
