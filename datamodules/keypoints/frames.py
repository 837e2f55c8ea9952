"""Finds the image that a label file names, its video and its neighbours."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any
from unicodedata import normalize

from taskzoo.datamodules.keypoints.label_places import in_usual_places
from taskzoo.datamodules.keypoints.notes import Notes
from taskzoo.errors import DataError
from taskzoo.io.dicom import DICOM_SUFFIXES
from taskzoo.io.files import OUTPUT_MARKER, list_files, relative_name
from taskzoo.io.images import IMAGE_SUFFIXES
from taskzoo.io.video import VIDEO_SUFFIXES

UNITY_FRAME = re.compile(r"(\d\d-[0-9a-f]{64})-\d{4,}")
NUMBERED = re.compile(r"(.*?)(\d{1,18})")
VIDEO_FIELDS = ("vid_id", "video_id")
#: Files whose frames a SLEAP project may label.
RECORDINGS = (*VIDEO_SUFFIXES, *DICOM_SUFFIXES, ".h5", ".hdf5", ".slp")


def unity_frame(name: str) -> re.Match[str] | None:
    """Match a Unity frame name, whatever folder, suffix or copy mark it has. Group 1 is the video."""
    if len(name) < 72:  # no such name is shorter, and this test is quicker than the pattern
        return None
    stem = re.split(r"[\\/]", name)[-1].split(".")[0]
    return UNITY_FRAME.fullmatch(re.sub(r"_\(\d\)", "", stem).lower())


def stated_video(file: Path, entry: Mapping[str, Any]) -> str | None:
    """Return the video that an image is from, if its Unity name or its `entry` in the labels says so."""
    if match := unity_frame(file.name):
        return match[1]
    stated = (entry.get(field) for field in VIDEO_FIELDS)
    return next((f"video {each}" for each in stated if each not in (None, "")), None)


def source_of(file: Path, root: Path, numbered: bool) -> str:
    """The source that the file's name alone gives. `numbered` files are frames of a video."""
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
    """Looks where an image should be, and then anywhere under `root`."""

    def __init__(self, root: Path, notes: Notes) -> None:
        self.root = root
        self.notes = notes
        self._named_folders: set[str] = set()
        self._strays: dict[str, list[Path]] = {}  # by name, the files outside those folders

    @cached_property
    def _files(self) -> list[Path]:
        """Only SLEAP's and CVAT's labels name videos, so without those a video counts as passed over."""
        videos = (
            RECORDINGS if self.sleap_files else VIDEO_SUFFIXES if in_usual_places(self.root, ".xml") else ()
        )
        return list_files(self.root, (*IMAGE_SUFFIXES, ".json", *videos))

    @cached_property
    def sleap_files(self) -> list[Path]:
        files = []
        for parent, folders, names in os.walk(self.root):
            folders[:] = [
                name for name in folders if name[0] != "." and not Path(parent, name, OUTPUT_MARKER).exists()
            ]
            files += [Path(parent, name) for name in names if name[0] != "." and name[-4:].lower() == ".slp"]
        return sorted(files)

    @cached_property
    def images(self) -> list[Path]:
        return [file for file in self._files if not file.name.lower().endswith((".json", *RECORDINGS))]

    @property
    def videos(self) -> list[Path]:
        return [file for file in self._files if file.name.lower().endswith(VIDEO_SUFFIXES)]

    @property
    def json_files(self) -> list[Path]:
        return [file for file in self._files if file.suffix.lower() == ".json"]

    def expect(self, names: Iterable[str]) -> None:
        """Take note of the folders that a label file names, before any of its images is looked for."""
        folders = {name.replace("\\", "/").rpartition("/")[0] for name in names}
        self._named_folders |= {folded(folder.rpartition("/")[2]) for folder in folders} - {""}
        self._strays.clear()

    def find(self, name: str, folders: Sequence[Path] = (), kind: str = "image") -> Path:
        """Return the image or video that a label file calls `name`, trying `folders` and then the root first."""
        name = name.replace("\\", "/")
        direct = [(folder, name) for folder in (*folders, self.root)]
        if match := unity_frame(name):
            frame = match[0]
            name = match[0]
            direct.insert(0, (self.root, f"png-cache/{frame[:2]}/{frame[3:5]}/{frame[5:7]}/{frame}.png"))
        for folder, inside in direct:
            # This is quicker than pathlib, and never raises on an odd name.
            if os.path.isfile(os.path.join(folder, inside)):
                return folder / inside
        found = self._search(PurePosixPath(folded(name)), kind)
        self.notes.guess(
            f"{{count}} {kind}(s) are not at the path that the labels give, and were found by name: {{some}}.",
            f"{name} as {relative_name(found, self.root)}",
        )
        return found

    def _search(self, wanted: PurePosixPath, kind: str) -> Path:
        """Take the file whose path ends in the most of the wanted one."""
        parts = wanted.parts
        tails = [("", *parts), *(parts[start:] for start in range(len(parts) - 1))]
        files = next(filter(None, map(self._by_tail.get, tails)), None) or self._moved(wanted)
        if not files:
            raise DataError(f"there is no such {kind} under {self.root}. Add it, or remove its labels.")
        if len(files) > 1:
            raise DataError(f"it may be {files[0]} or {files[1]}. Give its whole path from {self.root}.")
        return files[0]

    def _moved(self, wanted: PurePosixPath) -> list[Path]:
        """Tell a moved image from a namesake: video2/img01.png does not stand in for video1/img01.png."""
        name, folder = wanted.name, wanted.parent.name
        namesakes = self._by_tail.get((name,), [])
        if not folder:
            return namesakes
        if folder in self._image_folders:
            return self._by_tail.get(("", name), []) if folder == folded(self.root.name) else []
        if name not in self._strays:
            self._strays[name] = [
                file for file in namesakes if folded(file.parent.name) not in self._named_folders
            ]
        return self._strays[name]

    @cached_property
    def _image_folders(self) -> set[str]:
        return {folded(file.parent.name) for file in self._findable}

    @cached_property
    def _findable(self) -> list[Path]:
        return [file for file in self._files if file.suffix.lower() != ".json"]

    @cached_property
    def _by_tail(self) -> dict[tuple[str, ...], list[Path]]:
        """The files under every end of their path, with and without the suffix. The root is the empty part."""
        index = defaultdict(list)
        for file in self._findable:
            folders = ["", *folded(relative_name(file, self.root)).split("/")[:-1]]
            for name in {folded(file.name), folded(file.stem)}:
                for start in range(len(folders) + 1):
                    index[(*folders[start:], name)].append(file)
        return index


def folded(name: str) -> str:
    """Return `name` as a file system that ignores case and accent encoding compares it."""
    return normalize("NFC", name).lower()
