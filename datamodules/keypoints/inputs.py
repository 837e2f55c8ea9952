"""Lists what `predict` works on: images, DICOM files, and stretches of videos and TIFF stacks."""

import os
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from taskzoo.core.outputs import PredictOptions
from taskzoo.datamodules.keypoints import media
from taskzoo.datamodules.keypoints.labels import KeypointItem, Origin
from taskzoo.errors import DataError, Report, import_extra
from taskzoo.io.dicom import DICOM_SUFFIXES, is_dicom
from taskzoo.io.files import name_inputs
from taskzoo.io.images import IMAGE_SUFFIXES
from taskzoo.io.video import VIDEO_SUFFIXES

#: What `predict` writes for each input, and for all together. The inputs' names must suit them.
OVERLAY = "{}_overlay.png"
LABELLED_VIDEO = "{}_overlay.mp4"
LENGTHS_PLOT = "{}_lengths.png"
BEATS_PLOT = "{}_beats.png"
TRACKS = "{}_tracks.csv"
SLEAP_TRACKS = "{}_tracks.slp"
OWN_FILES = (OVERLAY, LABELLED_VIDEO, LENGTHS_PLOT, BEATS_PLOT, TRACKS, SLEAP_TRACKS)
TABLES = ("labels.json", "keypoints.csv", "lengths.csv")
#: A video is shared among devices and resumed in stretches of this many frames.
FRAMES_PER_ITEM = 32


def list_inputs(inputs: Sequence[Path], report: Report, options: PredictOptions) -> list[KeypointItem]:
    """Return an item for each still, and one for each stretch of a video or cine."""
    items: list[KeypointItem] = []
    for stem, file in name_inputs(inputs, _endings(inputs), OWN_FILES, TABLES):
        try:
            items += _items_of(stem, file, options)
        except DataError as problem:
            report(problem)
    return items


def _endings(inputs: Sequence[Path]) -> list[str]:
    """Return how the files end that folders list. Without its extra, a kind is passed over with a warning."""
    endings = [*IMAGE_SUFFIXES, *(VIDEO_SUFFIXES if find_spec("av") else ())]
    if find_spec("pydicom"):
        endings += [*DICOM_SUFFIXES, *{name for folder in inputs for name in _dicom_without_suffix(folder)}]
    return endings


def _dicom_without_suffix(folder: Path) -> Iterator[str]:
    for parent, _, names in os.walk(folder):
        for name in names:
            is_bare = "." not in name or name.rpartition(".")[2].isdigit()
            file = Path(parent, name)
            if is_bare and name.upper() != "DICOMDIR" and file.is_file() and is_dicom(file):
                yield name


def _items_of(stem: str, file: Path, options: PredictOptions) -> list[KeypointItem]:
    seconds = None if media.is_plain_image(file) else media.probe(file).seconds
    if seconds is None:
        return [KeypointItem(stem, stem, (file,), labelled_as="upright")]
    if options.overlay and not media.stack_in(file):  # the core install reads a stack, and does without
        import_extra("av", "video", f"Writing the labelled video of {file}")
    frames = options.frames_of(file, len(seconds))
    items = []
    for start in range(0, len(frames), FRAMES_PER_ITEM):
        stretch = frames[start : start + FRAMES_PER_ITEM]
        origin = Origin(stem, frames=(stretch[0], stretch[-1] + 1))
        # No stem holds two slashes in a row, so this name is no other input's.
        items.append(KeypointItem(f"{stem}//{stretch[0]}", stem, (file,), origin=origin))
    return items
