"""64-bit digests of files' contents. They are cached, so that a file is read for this only once."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from taskzoo.errors import DataError
from taskzoo.io.cache import private_folder
from taskzoo.io.files import atomic_write

log = logging.getLogger(__name__)

#: Threads gain on large files and on network drives, and take turns in runs of this many files.
FILES_PER_JOB = 16
READERS = 8
FOLDER = "digests"
ANNOUNCED_BYTES = 2 * 10**9

#: Reads a file, and returns a hash in hexadecimal.
FileHash = Callable[[Path], str]


def digest_of(*parts: object) -> int:
    """Return the digest of some plain values."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest())


def file_digests(files: Sequence[Path], hash_of: FileHash) -> dict[Path, int]:
    """Return the first 64 bits of each file's hash. One that cannot be read is left to its loader to report."""
    versions = {}
    sizes = {}
    for file in files:
        with contextlib.suppress(OSError):
            status = file.stat()
            # ctime also catches a replacement that keeps the size and the modification time, as `cp -p` does.
            versions[file] = digest_of(
                os.path.abspath(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns
            )
            sizes[file] = status.st_size
    if not versions:
        return {}
    table = _table_for(list(versions), hash_of)
    known = _read(table)
    if new := [file for file, version in versions.items() if version not in known]:
        if (total := sum(sizes[file] for file in new)) > ANNOUNCED_BYTES:
            log.info("Reading %.0f GB once, to know these files by their contents.", total / 10**9)
        known |= {versions[file]: digest for file, digest in _read_files(new, hash_of).items()}
        with (
            contextlib.suppress(OSError),
            atomic_write(private_folder(FOLDER) / table, durable=False) as temporary,
        ):
            np.array(list(known.items()), "<u8").tofile(temporary)
    return {file: known[version] for file, version in versions.items() if version in known}


def _table_for(files: Sequence[Path], hash_of: FileHash) -> str:
    """Name the table that the files under one folder share."""
    folder = os.path.commonprefix([os.path.abspath(pick(map(str, files))) for pick in (min, max)])
    return f"{digest_of(os.path.dirname(folder), hash_of.__name__):016x}"


def _read(table: str) -> dict[int, int]:
    try:
        return dict(np.fromfile(private_folder(FOLDER) / table, "<u8").reshape(-1, 2).tolist())
    except (OSError, ValueError):
        return {}


def _read_files(files: Sequence[Path], hash_of: FileHash) -> dict[Path, int]:
    digests = {}

    def read(start: int) -> None:
        for file in files[start : start + FILES_PER_JOB]:
            with contextlib.suppress(DataError):
                digests[file] = int(hash_of(file)[:16], 16)

    with ThreadPoolExecutor(READERS) as pool:
        list(pool.map(read, range(0, len(files), FILES_PER_JOB)))
    return digests
