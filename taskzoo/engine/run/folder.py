"""A run's folder: its lock and its small files. Only rank zero writes here."""

import contextlib
import errno
import json
import logging
import math
import os
import platform
import re
import subprocess
import sys
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import IO, Any

import yaml

import taskzoo
from taskzoo.engine.config.expansion import read_yaml
from taskzoo.errors import UserError
from taskzoo.io.files import OUTPUT_MARKER, atomic_write, partial_files_of, remove_partial_files

log = logging.getLogger(__name__)

RUN_FILES = ("config.yaml", "result.json", "metrics.csv", "samples.csv", "checkpoints")
#: What a training run writes before its config.yaml, the first one first.
START_FILES = ("overrides.yaml", "split.json", "env.json")
#: All that a command may replace in its folder. Logs are only added to, and so are the loggers' subfolders.
OWN_FILES = (*RUN_FILES, *START_FILES, "skipped.txt", "curves.png", "samples.png", "previews")
LONGEST_NAME = 200  # bytes; file systems take 255
PACKAGES = (
    "torch",
    "torchvision",
    "pytorch-lightning",
    "torchmetrics",
    "hydra-core",
    "wandb",
    "numpy",
    "deepspeed",
)

_held_locks: list[IO[str]] = []  # closing the file would release its lock


def new_folder(parent: Path, suffix: str = "") -> Path:
    """Make a folder named by the time, that no run starting in the same second gets too."""
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S") + suffix
    parent.mkdir(parents=True, exist_ok=True)
    for attempt in range(1, sys.maxsize):
        folder = parent.absolute() / (stamp if attempt == 1 else f"{stamp}_{attempt}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def file_name(text: str) -> str:
    """Return users' text as one file's name, without a suffix. Different texts keep different names."""
    name = (
        re.sub(r'[\x00-\x1f<>:"/\\|?*]', "_", text)
        .encode(errors="replace")[:LONGEST_NAME]
        .decode(errors="ignore")
    )
    return name if name == text else f"{name}_{zlib.crc32(text.encode(errors='surrogatepass')):08x}"


def plain_json(value: Any) -> Any:
    """JSON has no NaN, so it becomes null."""
    if isinstance(value, Mapping):
        return {key: plain_json(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def refuse_existing(folder: Path, names: Iterable[str]) -> None:
    """Stop if `folder` holds anything under one of the `names` that a command is going to write."""
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise UserError(
            f"run_dir: {folder} holds {', '.join(taken)}, which this command may replace. "
            "Choose a new folder, or move that away."
        )


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.previews = path / "previews"
        self._lock: IO[str] | None = None
        self._found: set[str] = set()  # what the folder held when it was claimed

    def holds_run(self) -> bool:
        return any((self.path / name).exists() for name in RUN_FILES)

    def status(self) -> str | None:
        """Return how the last command in this folder ended, if it has said so."""
        with contextlib.suppress(UserError, TypeError, ValueError):  # a user's own file may hold anything
            return dict(self.read("result.json", {})).get("status")
        return None

    def claim(self, resuming: bool, advice: str = "") -> None:
        """Lock the folder until this process ends, however it ends."""
        if self.path.is_file():
            raise UserError(f"run_dir: {self.path} is a file. Name a folder.")
        if not resuming and self.holds_run():
            raise UserError(f"run_dir: {self.path} holds another run. Choose a new folder{advice}.")
        if not (resuming and (self.path / "config.yaml").is_file()):
            left = self._left_by_failed_start()
            refuse_existing(self.path, (name for name in OWN_FILES if name not in left))
        self.path.mkdir(parents=True, exist_ok=True)
        self._found = set(os.listdir(self.path))
        # The marker also keeps this folder's pictures from being read as data.
        self._lock = (self.path / OUTPUT_MARKER).open("a")
        _held_locks.append(self._lock)
        try:
            _lock_file(self._lock)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN, errno.EDEADLK):
                self._lock = None
                raise UserError(
                    f"run_dir: {self.path} is in use by a live run. Stop it, or choose another folder."
                ) from None
            log.warning(
                "%s cannot be locked (%s): take care to start only one run in it.", self.path, error.strerror
            )
        self._remove_partial_files()

    def _left_by_failed_start(self) -> list[str]:
        """Return the files of a run that ended before it could be resumed."""
        has_begun = all((self.path / name).is_file() for name in (OUTPUT_MARKER, START_FILES[0]))
        return [*START_FILES] * has_begun + ["result.json"] * (self.status() == "failed")

    def _remove_partial_files(self) -> None:
        """Only the run's own, since other commands may be writing elsewhere in the folder."""
        for path in (self.path / name for name in OWN_FILES):
            remove_partial_files(path)
            for partial in partial_files_of(path):
                partial.unlink()

    def release(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def release_if_unused(self, remove: bool) -> None:
        """A command that stops at a mistake leaves no empty folder behind, and no mark on one of the user's."""
        if self._lock is not None and set(os.listdir(self.path)) - self._found == {OUTPUT_MARKER}:
            self.release()
            (self.path / OUTPUT_MARKER).unlink()
            if remove and not self._found:
                self.path.rmdir()

    def write(self, name: str, value: Any) -> None:
        if name.endswith(".yaml"):
            text = yaml.safe_dump(value, sort_keys=False, allow_unicode=True)
        else:
            text = json.dumps(plain_json(value), indent=2) + "\n"
        with atomic_write(self.path / name) as temporary:
            temporary.write_text(text, encoding="utf-8")

    def read(self, name: str, default: Any = None) -> Any:
        file = self.path / name
        if not file.is_file():
            return default
        try:
            value = read_yaml(file) if name.endswith(".yaml") else json.loads(file.read_bytes())
        except UserError:
            raise
        except (ValueError, yaml.YAMLError):
            value = None
        if not isinstance(value, dict | list):
            raise UserError(f"{file} is damaged. Restore it, or start a new run with weights=CHECKPOINT.")
        return value


@contextlib.contextmanager
def claimed_folder(
    named: Path | None, task: str, resuming: bool = False, suffix: str = "", advice: str = ""
) -> Iterator[RunFolder]:
    """Claim the named folder or a new one, for the checks inside this block and for the rest of the process."""
    folder = RunFolder(named or new_folder(Path("runs", task), suffix))
    existed = bool(named) and folder.path.exists()
    folder.claim(resuming, advice)
    try:
        yield folder
    except BaseException:
        folder.release_if_unused(remove=not existed)
        raise


def _lock_file(file: IO[str]) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        # Not flock, which forked loader workers would go on holding after the run is killed.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def environment(devices: Mapping[str, Any]) -> dict[str, Any]:
    versions = {"taskzoo": taskzoo.__version__, "python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"versions": versions, "commit": _commit(), "platform": platform.platform(), **devices}


def _commit() -> str | None:
    checkout = Path(taskzoo.__file__).parent.parent
    if not (checkout / ".git").exists():
        return None
    try:
        command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40"]
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
