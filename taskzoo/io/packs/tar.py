"""Finds where each member of an uncompressed tar file lies."""

import tarfile
from collections.abc import Iterator

from taskzoo.errors import DataError
from taskzoo.io.files import name_impostor
from taskzoo.io.kinds import START_BYTES, name_format
from taskzoo.io.packs.entries import CUT_OFF, NO_FILE, Entry, safe_name

#: More zeros than this at the end are room that a download has reserved and not filled.
MOST_PADDING = 2**22


def tar_entries(path: str) -> Iterator[Entry]:
    with open(path, "rb") as file:
        start = file.read(START_BYTES)
        file.seek(0)
        if start[257:262] != b"ustar" and name_format(start):
            raise DataError(
                f"{path}: it is compressed or no tar file, so its members cannot be read in random order. "
                "Decompress it to a plain .tar."
            )
        try:
            with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
                for member in tar:
                    if not member.isdir():
                        size = member.size if member.isreg() and not member.issparse() else NO_FILE
                        yield Entry(safe_name(member.name.removeprefix("./")), member.offset_data, size)
                file.seek(tar.offset)
        except (tarfile.TarError, ValueError, OverflowError, MemoryError):
            raise DataError(f"{path}: {name_impostor(start) or CUT_OFF}.") from None
        # tarfile takes a missing or damaged header for the end, and says nothing.
        rest = file.read(MOST_PADDING + 1)
    if rest.startswith(bytes(2 * tarfile.BLOCKSIZE)) and b"ustar" in rest:
        raise DataError(f"{path}: it is several tar files joined into one. Keep them as separate shards.")
    if any(rest) or not tarfile.BLOCKSIZE <= len(rest) <= MOST_PADDING:
        raise DataError(f"{path}: {CUT_OFF}.")
