"""Finds a folder's label files, and the images that they name."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from unicodedata import normalize

from taskzoo.core.data.split_names import SPLIT_WORDS
from taskzoo.datamodules.keypoints.frames import unity_frame
from taskzoo.datamodules.keypoints.notes import Notes
from taskzoo.errors import DataError
from taskzoo.io.dicom import DICOM_SUFFIXES
from taskzoo.io.files import OUTPUT_MARKER, list_files, list_folders, relative_name
from taskzoo.io.images import IMAGE_SUFFIXES
from taskzoo.io.video import VIDEO_SUFFIXES

#: Files whose frames a SLEAP project may label.
RECORDINGS = (*VIDEO_SUFFIXES, *DICOM_SUFFIXES, ".h5", ".hdf5", ".slp")


def in_usual_places(root: Path, suffix: str) -> list[Path]:
    """Return the files with this suffix in `root`, in annotations/, and in the folders named after a split."""
    inner = (each for each in list_folders(root) if each.name.lower() in ("annotations", *SPLIT_WORDS))
    files = (file for folder in (root, *inner) for file in sorted(folder.glob("[!.]*")))
    return [file for file in files if file.suffix.lower() == suffix]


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
