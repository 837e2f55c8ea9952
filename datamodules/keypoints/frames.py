"""Finds the image that a label file names, its video and its neighbours."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from unicodedata import normalize

from taskzoo.errors import DataError
from taskzoo.io.files import list_files, relative_name
from taskzoo.io.images import IMAGE_SUFFIXES

UNITY_FRAME = re.compile(r"(\d\d-[0-9a-f]{64})-\d{4,}")
NUMBERED = re.compile(r"(.*?)(\d{1,18})")


def unity_frame(name: str) -> re.Match[str] | None:
    """Match a Unity frame name, whatever folder, suffix or copy mark it has. Group 1 is the video."""
    if len(name) < 72:  # no such name is shorter, and this test is quicker than the pattern
        return None
    stem = re.split(r"[\\/]", name)[-1].split(".")[0]
    return UNITY_FRAME.fullmatch(re.sub(r"_\(\d\)", "", stem).lower())


def video_of(file: Path, root: Path, numbered: bool) -> str:
    """The name shared by frames that must stay in one split. `numbered` files are frames of a video."""
    if match := unity_frame(file.name):
        return match[1]
    name = relative_name(file, root)
    match = NUMBERED.fullmatch(file.stem) if numbered else None
    return name.removesuffix(file.name) + match[1] if match else name


def neighbour(file: Path, offset: int) -> Path | None:
    """The file whose name ends in this one's frame number plus `offset`, if there is one."""
    match = NUMBERED.fullmatch(file.stem)
    if match is None or (number := int(match[2]) + offset) < 0:
        return None
    candidates = (file.with_stem(f"{match[1]}{number:0{width}d}") for width in (len(match[2]), 1))
    return next((candidate for candidate in candidates if candidate.is_file()), None)


class ImageFinder:
    """Looks where an image should be, and lists the whole folder only if it is not there."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, name: str, folders: Sequence[Path] = ()) -> Path:
        name = name.replace("\\", "/")
        direct = [(folder, name) for folder in (*folders, self.root)]
        if match := unity_frame(name):
            frame = match[0]
            name = match[0]
            direct.insert(0, (self.root, f"png-cache/{frame[:2]}/{frame[3:5]}/{frame[5:7]}/{frame}.png"))
        for folder, inside in direct:
            if os.path.isfile(
                os.path.join(folder, inside)
            ):  # quicker than pathlib, and never raises on an odd name
                return folder / inside
        wanted = PurePosixPath(normalize("NFC", name).lower())
        files = self._by_last_part.get(wanted.name, [])
        if not files:
            raise DataError(f"there is no such image under {self.root}. Add it, or remove its labels.")
        shared = [self._shared_folders(file, wanted) for file in files]
        best = [file for file, count in zip(files, shared, strict=True) if count == max(shared)]
        if len(best) > 1:
            raise DataError(f"it may be {best[0]} or {best[1]}. Give its whole path from {self.root}.")
        return best[0]

    def _shared_folders(self, file: Path, wanted: PurePosixPath) -> tuple[int, bool]:
        parts = normalize("NFC", relative_name(file, self.root)).lower().split("/")[:-1]
        ours = parts[::-1]
        theirs = list(wanted.parts[:-1][::-1])
        count = next((n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
        return min(len(ours), len(theirs)) if count is None else count, ours == theirs

    @cached_property
    def _by_last_part(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for file in list_files(self.root, IMAGE_SUFFIXES):
            for key in {file.name, file.stem}:
                index[normalize("NFC", key).lower()].append(file)
        return index
