"""Keeps a run's folder in a store (`checkpoint.copy_to`), and brings it back from there (`resume=URL`).

Files go one by one, each whole or not at all, and in an order that leaves a run that can resume after any of them.
"""

import contextlib
import hashlib
import logging
import os
import secrets
import shlex
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ConfigDict, ValidationError

from taskzoo.engine.run.folder import OWN_FILES, RunFolder, file_name, new_folder
from taskzoo.errors import UserError
from taskzoo.io.cache import private_folder
from taskzoo.io.files import OUTPUT_MARKER, atomic_write
from taskzoo.io.stores import UPLOAD_SUFFIX, Store, Stored
from taskzoo.io.urls import Url

log = logging.getLogger(__name__)

RECORD = ".taskzoo-copy.json"
STAGING = ".taskzoo-copying"
CONFIG = "config.yaml"
LAST = "checkpoints/last.ckpt"
#: They say that a run has ended, so a run that goes on takes them away.
END_FILES = ("samples.csv", "result.json")
#: Fallbacks for a disk that has damaged `last.ckpt`.
LOCAL_FILES = ("checkpoints/previous.ckpt", "checkpoints/last.damaged")
RETRY_SECONDS = 60

Stamp = tuple[int, int]


class Record(BaseModel):
    """What a folder and its copy both hold, to tell whether they are one run and which has gone further."""

    model_config = ConfigDict(defer_build=True)

    #: How many copies each command has made, by a random name.
    copies: dict[str, int] = {}
    #: The size and the modification time that each file had when it was copied.
    files: dict[str, Stamp] = {}

    @classmethod
    def parse(cls, text: bytes | None) -> "Record":
        try:
            return cls.model_validate_json(text or b"{}")
        except ValidationError:
            return cls()

    @classmethod
    def of(cls, folder: Path) -> "Record":
        return cls.parse((folder / RECORD).read_bytes() if (folder / RECORD).is_file() else None)

    def write(self, folder: Path) -> None:
        with atomic_write(folder / RECORD) as temporary:
            temporary.write_text(self.model_dump_json(), encoding="utf-8")

    def is_same_run(self, other: "Record") -> bool:
        return not self.copies.keys().isdisjoint(other.copies)

    def covers(self, other: "Record") -> bool:
        return all(self.copies.get(command, -1) >= count for command, count in other.copies.items())


def _look_at(store: Store) -> tuple[Record, dict[str, Stored]]:
    record = Record.parse(store.read(RECORD))  # first, so that it never claims more than the files hold
    return record, {name: file for name, file in store.files().items() if not name.endswith(UPLOAD_SUFFIX)}


def _is_up_to_date(folder: Path, theirs: Record, files: dict[str, Stored]) -> bool:
    has_all = all((folder / name).is_file() for name in (CONFIG, LAST) if name in files)
    return has_all and Record.of(folder).covers(theirs)


def _order(name: str) -> tuple[int, str]:
    """What a file needs goes before it: the run's other files before its config, and `best` before `last`."""
    ranks = {CONFIG: 1, LAST: 3, "result.json": 4}
    return ranks.get(name, 2 if name.startswith("checkpoints/") else 0), name


def _note(folder: Path, url: str) -> Path:
    return private_folder("destinations") / hashlib.sha256(ascii((str(folder), url)).encode()).hexdigest()


def has_copied(folder: Path, url: str) -> bool:
    """Whether this user has had this very folder copied to `url`, which no file in the folder can vouch for."""
    with contextlib.suppress(OSError):
        return _note(folder, url).exists()
    return False


class Copier:
    """Copies a run's folder in a thread. Making one checks that `url` is free, or holds this run."""

    def __init__(self, folder: Path, url: str, is_resuming: bool) -> None:
        self.folder = folder
        self.url = url
        self._store = Store(url)
        self._command = secrets.token_hex(8)
        self._wanted = threading.Event()
        self._copying = threading.Lock()
        self._is_closed = False
        self._failure: str | None = None
        self._is_resuming = is_resuming
        self._check()

    def _check(self) -> tuple[Record, dict[str, Stored]]:
        theirs, files = _look_at(self._store)
        url = Url.of(self.url)
        if url.scheme in ("file", "local") and Path(url.place).resolve().is_relative_to(
            self.folder.resolve()
        ):
            raise UserError(
                f"checkpoint.copy_to: {self.url} is inside the run's folder. Choose another place."
            )
        resume = shlex.quote(f"resume={self.url}")
        if files and not theirs.copies:
            raise UserError(f"checkpoint.copy_to: {self.url} holds other files. Choose a new folder there.")
        if Record.of(self.folder).is_same_run(theirs):
            if not _is_up_to_date(self.folder, theirs, files):
                raise UserError(
                    f"checkpoint.copy_to: the run at {self.url} has gone further than {self.folder}. Continue from "
                    f"there with {resume}, or choose a new URL."
                )
        # A copy without a config is that of a run which died before its first copy, and may be this one's.
        elif files and (CONFIG in files or not self._is_resuming):
            raise UserError(
                f"checkpoint.copy_to: {self.url} holds another run. Choose a new URL, or continue it with {resume}"
            )
        return theirs, files

    def claim(self) -> None:
        """Take the copy over from any earlier command, which also shows before step 1 that it can be written."""
        theirs, files = self._check()  # again, as listing the data may have taken hours
        sent = {
            name: stamp
            for name, stamp in theirs.files.items()
            if name in files and files[name].size == stamp[0]
        }
        self._record = Record(
            copies=theirs.copies | Record.of(self.folder).copies | {self._command: 0}, files=sent
        )
        self._ended = {name for name in END_FILES if name in files}
        self._send_record()
        with _staging(self.folder) as staging:
            (staging / "empty").touch()  # opening our own marker would release the folder's lock
            self._store.upload(staging / "empty", OUTPUT_MARKER)
        with contextlib.suppress(OSError):
            _note(self.folder, self.url).touch()
        log.info("The run's folder is also kept in %s.", self.url)
        threading.Thread(target=self._serve, daemon=True).start()

    def request(self) -> None:
        """Have the folder copied soon. Requests that come during a copy count as one."""
        self._wanted.set()

    def _serve(self) -> None:
        while not self._is_closed:
            self._wanted.wait(RETRY_SECONDS if self._failure else None)
            self._wanted.clear()
            self.copy()

    def copy(self) -> None:
        """Copy what has changed, and return when that is done or has failed."""
        with self._copying:
            if self._is_closed:
                return
            try:
                self._copy_changes()
            except (UserError, OSError) as error:
                if str(error) != self._failure:
                    log.warning("%s The last copy is unharmed, and this one will be tried again.", error)
                self._failure = str(error)
            else:
                if self._failure:
                    log.info("The copy in %s is up to date again.", self.url)
                self._failure = None

    def close(self) -> str | None:
        """Wait for the last copy. Return why it has failed, if it has."""
        with self._copying:
            self._is_closed = True
            self._wanted.set()
            try:
                self._copy_changes()
            except (UserError, OSError) as error:
                return str(error)
        return None

    def _copy_changes(self) -> None:
        if not (self.folder / CONFIG).is_file():
            raise UserError(f"{self.folder} has lost its {CONFIG}, so it is not copied.")
        with _staging(self.folder) as staging:
            changed = self._stage(staging)
            for name in self._ended - {name for name in END_FILES if (self.folder / name).exists()}:
                self._check_still_ours()
                self._store.remove(name)
                self._ended.remove(name)
            for name, stamp in changed:
                self._check_still_ours()
                self._ended |= {name} & set(END_FILES)
                self._store.upload(staging / name, name)
                self._record.files[name] = stamp
                (staging / name).unlink()
        self._check_still_ours()
        self._record.copies[self._command] += 1
        self._send_record()

    def _stage(self, staging: Path) -> list[tuple[str, Stamp]]:
        """Hold the changed files still, the last first, so that each is no older than those that need it."""
        changed = []
        for name in sorted(_files_in(self.folder), key=_order, reverse=True):
            source, staged = self.folder / name, staging / name
            with contextlib.suppress(FileNotFoundError):
                status = source.stat()
                if (stamp := (status.st_size, status.st_mtime_ns)) != self._record.files.get(name):
                    staged.parent.mkdir(parents=True, exist_ok=True)
                    _hold_still(source, staged)
                    changed.append((name, stamp))
        return changed[::-1]

    def _check_still_ours(self) -> None:
        theirs = Record.parse(self._store.read(RECORD))
        if not self._record.covers(theirs):
            raise UserError(f"Another command has taken {self.url} over, so this one copies nothing there.")
        if not theirs.copies:  # the copy has been deleted
            self._record.files.clear()
            self._send_record()
            raise UserError(f"{self.url} has lost its files.")

    def _send_record(self) -> None:
        self._record.write(self.folder)  # first, so that the folder is never behind its own copy
        self._store.upload(self.folder / RECORD, RECORD)


def _files_in(folder: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for file in (Path(parent, name) for name in names if not name.startswith(".")):
            name = file.relative_to(folder).as_posix()
            if name not in LOCAL_FILES and file.is_file() and not file.is_symlink():
                yield name


def _hold_still(source: Path, staged: Path) -> None:
    if source.suffix == ".ckpt":  # these are replaced and never edited, so a link will do
        with contextlib.suppress(OSError):
            return os.link(source, staged)
    shutil.copyfile(source, staged)


@contextlib.contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    staging = folder / STAGING
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def default_folder(url: str) -> Path:
    """Name the folder for `resume=URL` without a `run_dir`: the same on every rank, and for a requeued job."""
    return Path("runs", "resumed", file_name(Url.of(url).place.strip("/"))).absolute()


def restore(url: str, folder: Path) -> bool:
    """Make `folder` hold the run at `url`, unless it does. Return whether there is one."""
    store = Store(url)
    theirs, files = _look_at(store)
    if not (theirs.copies and CONFIG in files):
        return False
    if not _is_up_to_date(folder, theirs, files):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{STAGING}.lock"):  # under a launcher, every rank gets here
            if not _is_up_to_date(folder, theirs, files):
                _download(store, theirs, files, RunFolder(folder))
    return True


def _download(store: Store, theirs: Record, files: dict[str, Stored], folder: RunFolder) -> None:
    is_same_run = Record.of(folder.path).is_same_run(theirs)
    if (folder.path / CONFIG).exists() and not is_same_run:
        raise UserError(
            f"run_dir: {folder.path} holds another run than {store.url}. Choose a new run_dir or URL."
        )
    folder.claim(resuming=True)
    try:
        with _staging(folder.path) as staging:
            log.info("Bringing the run from %s to %s.", store.url, folder.path)
            for name in sorted(
                (name for name in files if not name.startswith(".")), key=_order, reverse=True
            ):
                store.download(files[name], staging / name)
                if (stamp := theirs.files.get(name)) is not None:  # so that it need not be sent back
                    os.utime(staging / name, ns=(stamp[1], stamp[1]))
            names = sorted({*os.listdir(staging), *OWN_FILES}, key=lambda name: name == CONFIG)
            if earlier := [name for name in reversed(names) if os.path.lexists(folder.path / name)]:
                aside = new_folder(folder.path / ".replaced")
                log.info("What the folder held under the same names is now in %s.", aside)
                for name in earlier:
                    (folder.path / name).rename(aside / name)
            theirs.write(folder.path)
            for name in (name for name in names if (staging / name).exists()):
                (staging / name).rename(folder.path / name)
    finally:
        folder.release()  # this may not be rank zero
