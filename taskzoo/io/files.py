"""Lists folders as people keep them, and writes files that are whole or absent."""

import contextlib
import functools
import hashlib
import logging
import os
import re
import secrets
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from taskzoo.errors import DataError, UserError

log = logging.getLogger(__name__)

#: Marks a folder that we wrote, so that it is never read back as data by accident.
OUTPUT_MARKER = ".taskzoo-output"

# Besides these, every name that starts with a dot or with Office's `~$` is passed over.
JUNK = frozenset(
    {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
    | {"thumbs.db", "desktop.ini"}
)
_DIGITS = re.compile(r"([0-9]+)")
_PARTIAL = re.compile(r"\..*\.[0-9a-f]{8}\.partial(\.[^.]*)?", re.DOTALL)


def natural_key(text: str) -> tuple[tuple[str | int, ...], str]:
    """Sort key that puts frame2 before frame10, whatever the letter case."""
    parts: list[str | int] = list(_DIGITS.split(text.casefold()))
    parts[1::2] = map(int, parts[1::2])
    return tuple(parts), text


def list_files(root: str | Path, suffixes: Iterable[str]) -> list[Path]:
    """List the files at any depth under `root` that end in one of `suffixes`, in any letter case.

    Hidden files, system junk, subfolders that we wrote, and links to a folder above or to one that is listed
    anyway are passed over. A broken link is listed, so that reading it reports it.
    """
    endings = tuple(suffix.lower() for suffix in ([suffixes] if isinstance(suffixes, str) else suffixes))
    root = Path(root).expanduser()
    return list(_walk(root, endings, (Path(os.path.realpath(root)),)))


def list_folders(root: str | Path) -> list[Path]:
    """List the direct subfolders of `root` without junk, our own output and links to a folder above."""
    root = Path(root).expanduser()
    above = (Path(os.path.realpath(root)),)
    return [root / entry.name for entry in _entries(root) if _is_folder(entry) and _target(entry, above)]


def _walk(folder: Path, endings: tuple[str, ...], above: tuple[Path, ...]) -> Iterator[Path]:
    for entry in _entries(folder):
        if _is_folder(entry):
            target = _target(entry, above)
            if target and entry.is_symlink() and _is_listed(target, above[0]):
                _mention_alias(entry.path, target)
            elif target:
                yield from _walk(folder / entry.name, endings, (*above, target))
        elif entry.name.lower().endswith(endings) and (entry.is_symlink() or entry.is_file()):
            yield folder / entry.name


@functools.cache  # so that each link is mentioned once
def _mention_alias(link: str, target: Path) -> None:
    log.warning("%s is a link to %s, whose files are read once, under that folder's own name.", link, target)


def _is_listed(folder: Path, root: Path) -> bool:
    return folder.is_relative_to(root) and not any(map(_is_junk, folder.relative_to(root).parts))


def _is_junk(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in JUNK


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if not _is_junk(entry.name)]
    except OSError as error:
        raise DataError(f"{folder}: this folder cannot be listed ({error.strerror}).") from None
    return sorted(kept, key=lambda entry: natural_key(entry.name))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _target(entry: os.DirEntry[str], above: tuple[Path, ...]) -> Path | None:
    """Return where a subfolder really is, or None if it must not be entered."""
    if os.path.exists(os.path.join(entry.path, OUTPUT_MARKER)):
        return None
    if not entry.is_symlink():
        return above[-1] / entry.name
    target = Path(os.path.realpath(entry.path))
    return None if any(folder.is_relative_to(target) for folder in above) else target


def relative_name(file: str | Path, root: str | Path) -> str:
    """Return the path of `file` below `root`, with forward slashes."""
    text = str(file)
    prefix = f"{root}{os.sep}"
    # The first branch is ten times faster, which counts at 100,000 files.
    relative = text[len(prefix) :] if text.startswith(prefix) else os.path.relpath(file, root)
    return relative.replace(os.sep, "/")


def name_inputs(inputs: Sequence[Path], suffixes: Iterable[str]) -> list[tuple[str, Path]]:
    """Expand files and folders into files, each with a stem for its outputs that no other one has.

    Stems keep the subfolders below an input folder. Those that collide take their suffix (`a_jpg`,
    `a_png`), or else the name of their input's folder (`left/a`, `right/a`), or else a number.
    """
    endings = tuple(suffixes)
    found: dict[str, tuple[str, str, Path]] = {}
    for given in (Path(each).expanduser() for each in inputs):
        if given.is_dir():
            base = given
            files = list_files(given, endings)
        elif given.exists():
            base = given.parent
            files = [given]
        else:
            raise UserError(f"input: {given} does not exist.")
        folder = os.path.basename(os.path.abspath(base)) or "root"
        for file in files:
            stem = os.path.splitext(relative_name(file, base))[0]
            found.setdefault(os.path.abspath(file), (stem, folder, file))
    stems = _distinguish(list(found.values()))
    return [(stem, file) for stem, (_, _, file) in zip(stems, found.values(), strict=True)]


def _distinguish(found: list[tuple[str, str, Path]]) -> list[str]:
    counts = Counter(_folded(stem) for stem, _, _ in found)
    with_suffix = Counter((_folded(stem), file.suffix.lower()) for stem, _, file in found)
    with_folder = Counter((_folded(stem), _folded(folder)) for stem, folder, _ in found)
    taken = {stem for stem, count in counts.items() if count == 1}
    numbers: Counter[str] = Counter()
    stems = []
    for stem, folder, file in found:
        key = _folded(stem)
        if counts[key] > 1:
            if with_suffix[key, file.suffix.lower()] == 1:
                stem = f"{stem}_{file.suffix[1:].lower()}"
            elif with_folder[key, _folded(folder)] == 1:
                stem = f"{folder}/{stem}"
            wanted = stem
            while _folded(stem) in taken:
                numbers[wanted] += 1
                stem = f"{wanted}_{numbers[wanted] + 1}"
            taken.add(_folded(stem))
        stems.append(stem)
    return stems


def _folded(stem: str) -> str:
    """Return `stem` as a file system that ignores case and accent encoding compares it."""
    return unicodedata.normalize("NFC", stem).casefold()


@contextlib.contextmanager
def atomic_write(path: str | Path, durable: bool = True) -> Iterator[Path]:
    """Yield a hidden path with the same suffix to write to, and move it over `path` on success.

    `durable` waits until the file is on the disk, so that it also survives a power cut.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The stem is cut so that a name near the file system's limit still fits.
    temporary = path.with_name(f".{path.stem[:40]}.{secrets.token_hex(4)}.partial{path.suffix}")
    try:
        yield temporary
        if durable:
            _sync(temporary, os.O_RDWR)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
    if durable:
        with contextlib.suppress(OSError):  # Windows and some network drives cannot sync a folder
            _sync(path.parent, os.O_RDONLY)


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_partial(name: str) -> bool:
    """Tell whether `name` is that of a temporary file of `atomic_write`."""
    return _PARTIAL.fullmatch(name) is not None


def remove_partial_files(folder: str | Path) -> None:
    """Delete what killed writers left at any depth under `folder`. Call it while nobody writes there."""
    for parent, _, names in os.walk(folder):
        for name in filter(is_partial, names):
            Path(parent, name).unlink(missing_ok=True)


def file_hash(path: str | Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise unreadable(path, error) from None


def unreadable(path: str | Path, error: OSError) -> DataError:
    """Return the error to raise for a file that could not be opened or read."""
    if isinstance(error, FileNotFoundError):
        cause = "it is a link to a file that is gone" if os.path.islink(path) else "the file does not exist"
        return DataError(f"{path}: {cause}.")
    return DataError(f"{path}: the file cannot be read ({error.strerror or error}).")


def name_impostor(start: bytes) -> str | None:
    """Say what a file that begins with `start` is, if it is one that failed downloads leave behind."""
    text = start[:512].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return "the file is empty. Download or copy it again"
    if text.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the file itself. Run `git lfs pull`, or download the file"
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<body", b"<?xml", b"<!--")):
        return "it is an HTML page, saved in place of the file. Download it again from its direct link"
    return None
