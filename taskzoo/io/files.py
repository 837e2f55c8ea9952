"""Lists folders as people keep them, and writes files that are whole or absent."""

import contextlib
import glob
import hashlib
import logging
import os
import re
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from taskzoo.errors import DataError, UserError
from taskzoo.io.kinds import DATA_SUFFIXES, PACK_NAME, STILL_SUFFIXES, format_of, is_animation, some
from taskzoo.io.stems import ONE_IMAGE, distinguish, fit_stems

log = logging.getLogger(__name__)

#: Marks a folder that we wrote, so that it is never read back as data by accident.
OUTPUT_MARKER = ".taskzoo-output"

# Besides these, every name that starts with a dot or with Office's `~$` is passed over.
JUNK = frozenset(
    {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
    | {"thumbs.db", "desktop.ini"}
)
# Hidden names that programs make. Any other may be the user's own data, and is mentioned.
_MACHINE_MADE = re.compile(r"\.(_|ipynb_checkpoints|thumb|trash|appledouble|@)", re.IGNORECASE)
_DIGITS = re.compile(r"([0-9]+)")
_PARTIAL = re.compile(r"\..*\.[0-9a-f]{8}\.partial(\.[^.]*)?", re.DOTALL)
_PACK = re.compile(rf"(?:{PACK_NAME})\Z", re.IGNORECASE)

#: The paths that a listing leaves out though they may be data, by kind.
PassedOver = defaultdict[str, list[str]]


def natural_key(text: str) -> tuple[tuple[str | int, ...], str]:
    """Sort key that puts frame2 before frame10, whatever the letter case."""
    parts: list[str | int] = list(_DIGITS.split(text.casefold()))
    parts[1::2] = map(int, parts[1::2])
    return tuple(parts), text


def list_files(root: str | Path, suffixes: Iterable[str]) -> list[Path]:
    """List the files at any depth under `root` that end in one of `suffixes`, in any letter case.

    Hidden files, system junk, animations, subfolders that we wrote, and links to a folder above or to one that
    is listed anyway are passed over. One warning counts all that may be data. A broken link is listed, so that
    reading it reports it. Where the images are not loose but in packs, their members are listed.
    """
    root = Path(root).expanduser()
    walk = _Walk(tuple(suffix.lower() for suffix in ([suffixes] if isinstance(suffixes, str) else suffixes)))
    is_one_pack = is_pack(root)
    files = [] if is_one_pack else list(walk.files(root, (Path(os.path.realpath(root)),)))
    if packs := [root] if is_one_pack else walk.take_packs(files):
        from taskzoo.io.packs import list_members  # which builds on this module

        files += list_members(root, packs, walk.endings, walk.passed_over)
    if walk.passed_over:
        kinds = [
            f"{len(paths):,} {kind} ({some([relative_name(path, root) for path in paths])})"
            for kind, paths in walk.passed_over.items()
        ]
        log.warning("%s: passing over %s.", root, "; ".join(kinds))
    return files


def is_pack(path: Path) -> bool:
    """Tell whether `path` is a tar shard, a parquet file or an LMDB's data file."""
    return bool(_PACK.search(path.name)) and os.path.isfile(path)


def is_folder(path: Path) -> bool:
    """Tell whether `list_files` takes `path`: a folder, or a pack that stands for one."""
    return path.is_dir() or is_pack(path)


def list_folders(root: str | Path) -> list[Path]:
    """List the direct subfolders of `root` without junk, our own output and links to a folder above."""
    root = Path(root).expanduser()
    above = (Path(os.path.realpath(root)),)
    folders = (entry for entry in _entries(root) if _is_folder(entry) and not is_junk(entry.name))
    return [root / entry.name for entry in folders if _target(entry, above)]


class _Walk:
    """Finds the files with some endings, and keeps by kind whatever else may be data."""

    def __init__(self, endings: tuple[str, ...]) -> None:
        self.endings = endings
        self.passed_over: PassedOver = defaultdict(list)

    def take_packs(self, files: list[Path]) -> list[Path]:
        """Return the packs that were passed over, if they are the data. Then only labels stay in `files`.

        Beside loose data, an archive is most likely what that was unpacked from. Beside more packs than there are
        pictures, those illustrate the set.
        """
        # Parquet beside shards is their metadata, as img2dataset writes it.
        kinds = [".tar file(s)" if ".tar file(s)" in self.passed_over else ".parquet file(s)", ".mdb file(s)"]
        packs = [path for kind in kinds for path in self.passed_over.get(kind, ()) if _PACK.search(path)]
        if not packs or ".png" not in self.endings:
            return []
        loose = [file for file in files if file.suffix.lower() not in (".json", ".txt")]
        if len(loose) >= len(packs) or not all(file.suffix.lower() in STILL_SUFFIXES for file in loose):
            return []
        for kind in kinds:
            self.passed_over.pop(kind, None)
        if loose:
            self.passed_over["loose image(s) beside the packs"] = list(map(str, loose))
            files[:] = [file for file in files if file not in loose]
        return list(map(Path, packs))

    def files(self, folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        for entry in _entries(folder):
            kind = None
            if is_junk(entry.name):
                kind = "hidden file(s) or folder(s)" if self._hides_data(entry) else None
            elif not _is_folder(entry):
                if not entry.name.lower().endswith(self.endings):
                    kind = _unread_kind(entry)
                elif is_animation(entry.path):
                    kind = "animation(s)"
                elif entry.is_symlink() or entry.is_file():
                    yield folder / entry.name
            elif (target := _target(entry, above)) is None:
                kind = "folder(s) that taskzoo wrote" if _is_output(entry) else None
            elif entry.is_symlink() and _is_listed(target, above[0]):
                kind = "link(s) to a folder that is read under its own name"
            else:
                yield from self.files(folder / entry.name, (*above, target))
            if kind:
                self.passed_over[kind].append(entry.path)

    def _hides_data(self, entry: os.DirEntry[str]) -> bool:
        if not entry.name.startswith(".") or _MACHINE_MADE.match(entry.name) or is_partial(entry.name):
            return False
        names = [entry.name]
        with contextlib.suppress(OSError):
            names = os.listdir(entry.path)
        return any(name.lower().endswith(self.endings) for name in names)


def _unread_kind(entry: os.DirEntry[str]) -> str | None:
    """Name the kind of a file that may be data. DICOM files often have no suffix, or a number for one."""
    name = entry.name.lower()
    if name.endswith(DATA_SUFFIXES):
        return f"{max(filter(name.endswith, DATA_SUFFIXES), key=len)} file(s)"
    is_bare = "." not in name or name.rpartition(".")[2].isdigit()
    is_data = is_bare and os.path.isfile(entry.path) and format_of(entry.path)
    return "file(s) without a suffix" if is_data else None


def _is_listed(folder: Path, root: Path) -> bool:
    return folder.is_relative_to(root) and not any(map(is_junk, folder.relative_to(root).parts))


def is_junk(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in JUNK


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: natural_key(entry.name))
    except OSError as error:
        raise DataError(f"{folder}: this folder cannot be listed ({error.strerror}).") from None


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _is_output(folder: os.DirEntry[str]) -> bool:
    return os.path.exists(os.path.join(folder.path, OUTPUT_MARKER))


def _target(entry: os.DirEntry[str], above: tuple[Path, ...]) -> Path | None:
    """Return where a subfolder really is, or None if it must not be entered."""
    if _is_output(entry):
        return None
    if not entry.is_symlink():
        return above[-1] / entry.name
    target = Path(os.path.realpath(entry.path))
    return None if any(folder.is_relative_to(target) for folder in above) else target


def as_unpacked(file: str | Path) -> str:
    """Return where a file lies, or where a pack's member would. Layouts go by this, and nothing opens it."""
    return getattr(file, "unpacked", "") or str(file)


def relative_name(file: str | Path, root: str | Path) -> str:
    """Return the path of `file` below `root`, with forward slashes. A member's leaves its pack out."""
    text = as_unpacked(file)
    prefix = f"{root}{os.sep}"
    # The first branch is ten times faster, which counts at 100,000 files.
    relative = text[len(prefix) :] if text.startswith(prefix) else os.path.relpath(text, root)
    return relative.replace(os.sep, "/")


def name_inputs(
    inputs: Sequence[Path],
    suffixes: Iterable[str],
    outputs: Sequence[str] = ONE_IMAGE,
    shared: Iterable[str] = (),
) -> list[tuple[str, Path]]:
    """Expand files and folders into files, each with a stem for its outputs that no other one has.

    Stems keep the subfolders below an input folder. Those that collide take their suffix (`a_jpg`,
    `a_png`), or else the name of their input's folder (`left/a`, `right/a`), or else a number.
    `outputs` and `shared` say what will be written, as for `fit_stems`.
    """
    endings = tuple(suffixes)
    found: dict[str, tuple[str, str, Path]] = {}
    for given in (each.expanduser() for each in inputs):
        if is_folder(given):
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
    natural = [stem for stem, _, _ in found.values()]
    stems = fit_stems(distinguish(list(found.values())), outputs, shared, natural)
    return [(stem, file) for stem, (_, _, file) in zip(stems, found.values(), strict=True)]


@contextlib.contextmanager
def atomic_write(path: str | Path, durable: bool = True) -> Iterator[Path]:
    """Yield a hidden path with the same suffix to write to, and move it over `path` on success.

    `durable` waits until the file is on the disk, so that it also survives a power cut.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(_partial_name(path, secrets.token_hex(4)))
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


def _partial_name(path: Path, token: str) -> str:
    # The stem is cut so that a name near the file system's limit still fits.
    return f".{path.stem[:40]}.{token}.partial{path.suffix}"


def partial_files_of(path: Path) -> list[Path]:
    """List what killed writers of `path` left beside it. Stems count as far as their first 40 characters."""
    start, end = _partial_name(path, "/").split("/")
    return sorted(path.parent.glob(f"{glob.escape(start)}{'[0-9a-f]' * 8}{glob.escape(end)}"))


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


def as_path(path: str | Path) -> Path:
    """Unlike `Path(path)`, this keeps the class by which a pack's member opens."""
    return Path(path) if isinstance(path, str) else path


def file_hash(path: str | Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    try:
        with as_path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise unreadable(path, error) from None


def file_version(path: str | Path) -> tuple[int, ...]:
    """Return what changes when a file is edited or replaced, for the key of a cache in memory."""
    try:
        status = as_path(path).stat()
    except OSError as error:
        raise unreadable(path, error) from None
    return status.st_ino, status.st_size, status.st_mtime_ns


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
