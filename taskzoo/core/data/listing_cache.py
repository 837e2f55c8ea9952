"""Keeps a large listing in the cache, so that a second start lists, checks and splits nothing.

A listing is a pickle, since its items are objects of any class. No data can supply one: it is read only from a folder
that this user alone can open, from a file that this user owns, under a name that hashes the data's inode change times.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from stat import S_ISDIR
from typing import Any

import numpy as np

from taskzoo.core.data import AnyData
from taskzoo.core.data.item_arrays import in_arrays
from taskzoo.core.data.listing import Listing
from taskzoo.core.data.seen import Seen
from taskzoo.core.items import fingerprint
from taskzoo.io.cache import private_folder
from taskzoo.io.files import OUTPUT_MARKER, atomic_write
from taskzoo.io.limits import DEFAULTS, limit

log = logging.getLogger(__name__)

#: Fewer samples are listed within seconds, and take little memory as objects.
LEAST_ITEMS = 10_000
FOLDER = "listings"
MOST_KEPT = 32
#: These arguments have no part in a listing.
_OF_LOADERS = ("batch_size", "val_batch_size", "num_workers", "seed")

#: A logger's name, a level and a message.
Line = tuple[str, int, str]


def list_for_training(data: AnyData, held_out: Sequence[str] = ()) -> None:
    """Do `data.prepare_training`, or take its result from the cache while the files and arguments are the same."""
    paths = data.listed_from() if data.is_built_in and data._built_with is not None else []
    state = _state_of(paths) if paths else ""
    arguments = data._built_with or {}
    key = _key(state, data, arguments, held_out, data.seen)
    if state and (kept := _read(key)):
        data.listing, lines = kept
        log.info("The data has not changed, so its listing comes from the cache.")
        for name, level, message in lines:
            logging.getLogger(name).log(level, "%s", message)
        return
    with _recorded() as lines:
        data.prepare_training(held_out)
    listing = data.listing = replace(data.listing, val_fingerprint=fingerprint(data.items["val"]))
    if not (state and len(listing.items["train"]) >= LEAST_ITEMS and _lies_within(listing, paths)):
        return
    data.items = {
        split: in_arrays(items) if len(items) >= LEAST_ITEMS else items for split, items in data.items.items()
    }
    # A resumed run passes in what this start has decided, and must find the same listing.
    learnt = data.split_record()
    decided = {
        name: learnt.get(name, value) if value == "auto" else value for name, value in arguments.items()
    }
    if not any("cannot be read (" in problem for problem in listing.problems):  # a disk may fail for a moment
        _write(f"{key}.{_key(state, data, decided, data.held_out, listing.seen)}", (data.listing, lines))


def _key(state: str, data: AnyData, arguments: Mapping[str, Any], held_out: Sequence[str], seen: Seen) -> str:
    deciding = sorted((name, value) for name, value in arguments.items() if name not in _OF_LOADERS)
    facts = (
        state,
        type(data).__qualname__,
        deciding,
        data.listing_rules,
        list(map(limit, DEFAULTS)),
        list(held_out),
    )
    return hashlib.sha256(f"{facts!a}{seen.trained} {seen.held_out}".encode()).hexdigest()[:32]


def _state_of(paths: Iterable[Path]) -> str:
    """Return a digest that changes with any file under `paths`, and with the code that lists them."""
    digest = hashlib.sha256(_code())
    visited: set[str] = set()

    def add(path: str, name: str) -> None:
        try:
            status = os.stat(path)
        except OSError:
            digest.update(ascii(name).encode())
            return
        if not S_ISDIR(status.st_mode):
            digest.update(ascii((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
        elif (real := os.path.realpath(path)) not in visited:
            visited.add(real)
            names = sorted(os.listdir(path)) if os.access(path, os.R_OK) else []
            # Runs may lie among the data, and an LMDB's other readers write to its lock.
            for each in () if name and OUTPUT_MARKER in names else names:
                if not each.startswith(".") and each != "lock.mdb":
                    add(f"{path}{os.sep}{each}", f"{name}/{each}")

    for path in paths:
        digest.update(ascii((str(path), os.path.abspath(path))).encode())
        add(str(path), "")
    return digest.hexdigest()


@functools.cache
def _code() -> bytes:
    digest = hashlib.sha256(f"{sys.version} {np.__version__}".encode())
    for package in ("core", "io", "datamodules"):
        for file in sorted(Path(str(resources.files(f"taskzoo.{package}"))).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.digest()


def _lies_within(listing: Listing[Any], paths: Sequence[Path]) -> bool:
    """Whether every sample comes from the files whose changes are noticed."""
    starts = tuple("" if path == Path() else str(path) for path in paths)
    items = (item for part in listing.items.values() for item in part)
    return all(item.files and all(str(file).startswith(starts) for file in item.files) for item in items)


@contextlib.contextmanager
def _recorded() -> Iterator[list[Line]]:
    """Collect what is logged, since each start must say what was passed over or assumed."""
    lines: list[Line] = []

    class Recorder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if not record.name.startswith("taskzoo.io.") or record.levelno > logging.INFO:  # not the progress
                lines.append((record.name, record.levelno, record.getMessage()))

    logger, recorder = logging.getLogger("taskzoo"), Recorder()
    logger.addHandler(recorder)
    try:
        yield lines
    finally:
        logger.removeHandler(recorder)


def _read(key: str) -> tuple[Listing[Any], list[Line]] | None:
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
        for file in private_folder(FOLDER).glob(f"*{key}*.listing"):
            with file.open("rb") as stream:
                # Loading a pickle can run code, so it must be one that this user wrote.
                if hasattr(os, "getuid") and os.fstat(stream.fileno()).st_uid != os.getuid():
                    continue
                kept: tuple[Listing[Any], list[Line]] = pickle.load(stream)
            file.touch()  # the least recently used go first
            return kept
    return None


def _write(name: str, kept: tuple[Listing[Any], list[Line]]) -> None:
    try:
        folder = private_folder(FOLDER)
        with atomic_write(folder / f"{name}.listing") as temporary, temporary.open("wb") as file:
            pickle.dump(kept, file)
        for old in sorted(folder.glob("[!.]*.listing"), key=os.path.getmtime)[:-MOST_KEPT]:
            old.unlink()
    except OSError as error:
        log.warning("The listing is not kept in the cache (%s), so the next start makes it again.", error)
