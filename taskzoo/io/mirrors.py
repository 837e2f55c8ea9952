"""Copies the data behind URLs into the cache, once for each node, so that readers meet only local files."""

import contextlib
import hashlib
import logging
import os
import sys
import threading
from collections.abc import Iterable, Mapping
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from tqdm import tqdm

from taskzoo.errors import UserError
from taskzoo.io.cache import Copy
from taskzoo.io.files import OUTPUT_MARKER, is_partial
from taskzoo.io.stores import CONNECTIONS, Store, Stored, Unreachable
from taskzoo.io.urls import Url, note_copy, split_pattern

log = logging.getLogger(__name__)

PLAIN_LINE_SECONDS = 30


class _Fetched(NamedTuple):
    path: Path
    version: str


_fetched: dict[str, _Fetched] = {}
_fetching = threading.Lock()


def local_paths(urls: Iterable[str]) -> dict[str, Path]:
    """Fetch `urls`, and return where each one is. One inside another is there too, as with folders on a disk."""
    outermost = {url: url for url in urls}
    for url in outermost:
        around = [other for other in outermost if _part_below(url, other) is not None]
        outermost[url] = min(around, key=lambda other: len(Url.of(other).place), default=url)
    fetch(dict.fromkeys(outermost.values()))
    paths = {url: _fetched[top].path / (_part_below(url, top) or "") for url, top in outermost.items()}
    for url, path in paths.items():
        if not path.exists():
            raise _nothing_at(url)
        note_copy(url, path)
    return paths


def _part_below(inner: str, outer: str) -> str | None:
    below, above = Url.of(inner), Url.of(outer)
    start = f"{above.place.rstrip('/')}/"
    part = below.place.removeprefix(start).strip("/")
    is_inside = below.scheme == above.scheme and below.place.startswith(start) and not split_pattern(below)[1]
    if not is_inside or ".." in unquote(part).split("/") or (not part and below.query != above.query):
        return None
    return unquote(part) if below.scheme.startswith("http") else part


def versions() -> dict[str, str]:
    """Return a digest of the files behind each URL that this process has fetched."""
    return {url: each.version for url, each in _fetched.items()}


def fetch(wanted: Mapping[str, str | None]) -> None:
    """Bring each URL's copy up to date, or to the version that another rank has, and keep it for this process."""
    with _fetching, contextlib.ExitStack() as locks:
        mirrors = [_Mirror(url) for url in sorted(wanted.keys() - _fetched.keys())]
        for mirror in mirrors:
            locks.enter_context(mirror.copy.held())
        for mirror in mirrors:  # all of them first, so that no refusal comes after a long download
            mirror.review(wanted[mirror.url])
        for mirror in mirrors:
            mirror.complete()
            _fetched[mirror.url] = _Fetched(mirror.path, mirror.version)
            note_copy(mirror.url, mirror.path)
    for url, version in wanted.items():
        if version not in (None, _fetched[url].version):
            raise UserError(f"{url} has changed while the nodes were copying it. Start the command again.")


class _Mirror:
    """One URL's files in the cache. Each has a modification time that stands for its version, on every node."""

    def __init__(self, url: str) -> None:
        self.url = url
        try:
            self.copy = Copy(_digest(url))
        except OSError as error:
            raise UserError(
                f"{url} cannot be copied into the cache ({error}). Set TASKZOO_CACHE_DIR."
            ) from None
        # Readers go by the name of a folder or a file, such as `val` or `a.lmdb`.
        name = unquote(split_pattern(Url.of(url))[0].place).replace("\\", "/").rstrip("/").rpartition("/")[2]
        self.path = self.copy.folder / (name.replace(":", "_").lstrip(".") or "data")
        self._version_file = self.copy.folder / ".version"  # it is there only while the copy is whole
        self.version = ""
        self._missing: dict[Path, Stored] = {}

    def review(self, wanted: str | None) -> None:
        """Find what is missing, remove what is out of date, and make room."""
        self.version = self._version_file.read_text() if self._version_file.exists() else ""
        if self.version == wanted:
            return
        try:
            self._store = Store(self.url)
            files = _without_our_outputs(self._store.files())
        except Unreachable as failure:
            if not self.version or self.version != _version_of(self._present(), self.path):
                raise
            log.warning("%s Using the copy that the cache has.", failure)
            return
        if not files:
            raise _nothing_at(self.url)
        stamps = {self.path / name: _stamp(file) for name, file in files.items()}
        present = self._present()
        outdated = [path for path, stamp in present.items() if stamps.get(path) != stamp]
        if not all(is_partial(path.name) for path in outdated) and self.copy.is_read_by_others():
            raise UserError(
                f"{self.url} has changed, while another job on this node still reads its earlier files. Wait for "
                "that job, or give this one a cache of its own with TASKZOO_CACHE_DIR."
            )
        self._missing = {
            path: file
            for path, file in zip(stamps, files.values(), strict=True)
            if present.get(path) != stamps[path]
        }
        if outdated or self._missing:
            self._version_file.unlink(missing_ok=True)
        self._remove(outdated)
        size = sum(file.size for file in files.values())
        self.copy.reserve(size, self.url, size - sum(file.size for file in self._missing.values()))
        self.version = _version_of(stamps, self.path)

    def _present(self) -> dict[Path, tuple[int, int]]:
        paths = (Path(folder, name) for folder, _, names in os.walk(self.copy.folder) for name in names)
        statuses = ((path, path.stat()) for path in paths if path != self._version_file)
        return {path: (status.st_size, int(status.st_mtime)) for path, status in statuses}

    def _remove(self, files: list[Path]) -> None:
        for file in files:
            file.unlink()
            with contextlib.suppress(OSError):  # an empty folder might count as a class
                os.removedirs(file.parent)  # up to the copy's own, which holds its locks

    def complete(self) -> None:
        if self._missing:
            self._download()
        if not self._version_file.exists():
            self._version_file.write_text(self.version)

    def _download(self) -> None:
        is_watched = sys.stderr.isatty()
        bar = tqdm(
            desc=f"Copying {self.url}",
            total=sum(file.size for file in self._missing.values()),
            unit="B",
            unit_scale=True,
            leave=False,
            delay=0 if is_watched else PLAIN_LINE_SECONDS,
            mininterval=0.1 if is_watched else PLAIN_LINE_SECONDS,
        )
        counting = threading.Lock()

        def advance(size: int) -> None:
            with counting:
                bar.update(size)

        def download(path: Path) -> None:
            self._store.download(self._missing[path], path, advance)
            os.utime(path, (path.stat().st_atime, _stamp(self._missing[path])[1]))

        # Not an executor, whose threads a stopped command would have to wait for.
        with bar, ThreadPool(CONNECTIONS) as pool:
            for _ in pool.imap_unordered(download, self._missing):
                pass
        log.info("Copied %s file(s) of %s into the cache.", f"{len(self._missing):,}", self.url)


def _stamp(file: Stored) -> tuple[int, int]:
    """Return a copy's size and modification time, which is a second between 2001 and 2018."""
    return file.size, 10**9 + 2 * int(_digest(file.version)[:7], 16)


def _version_of(stamps: Mapping[Path, tuple[int, int]], root: Path) -> str:
    start = len(str(root))
    return _digest(ascii(sorted((path.as_posix()[start:], stamp) for path, stamp in stamps.items())))


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()


def _without_our_outputs(files: dict[str, Stored]) -> dict[str, Stored]:
    """A run's copy may lie below its data. It is no data, and changes all the time."""
    outputs = tuple(name.removesuffix(OUTPUT_MARKER) for name in files if name.endswith(f"/{OUTPUT_MARKER}"))
    return {name: file for name, file in files.items() if not name.startswith(outputs)}


def _nothing_at(url: str) -> UserError:
    return UserError(f"There is no file at {url}. Check the URL, and that your credentials may list it.")
