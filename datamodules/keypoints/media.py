"""One way to the pixels of an image, a DICOM file or a video's frame."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from taskzoo.datamodules.keypoints.geometry import Size
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.io.dicom import is_dicom, probe_dicom, read_dicom
from taskzoo.io.images import IMAGE_SUFFIXES, Picture, probe_image, read_image
from taskzoo.io.images.kept import read_kept
from taskzoo.io.video import is_video, probe_video, read_frame


class Medium(NamedTuple):
    """What a file's header says."""

    size: Size  # upright
    orientation: int = 1  # the EXIF rotation that labels may have to follow
    seconds: Array | None = None  # each frame's time; None for a still


def is_plain_image(file: Path) -> bool:
    """Tell whether `taskzoo.io.images` reads the file. Its name decides where it can, which saves opening it."""
    return file.name.lower().endswith(IMAGE_SUFFIXES) or not (is_video(file) or is_dicom(file))


def probe(file: Path) -> Medium:
    if is_plain_image(file):
        image = probe_image(file)
        return Medium((image.height, image.width), image.orientation)
    info = probe_video(file) if is_video(file) else probe_dicom(file)
    is_still = info.frames == 1 and not is_video(file)
    return Medium((info.height, info.width), seconds=None if is_still else info.seconds)


def times(video: Path) -> Array:
    """Return when each frame of a video or cine is shown."""
    return (probe_video(video) if is_video(video) else probe_dicom(video)).seconds


def read(file: Path, frame: int = 0, reach: int = 0, keep: bool = False) -> Picture:
    """`reach` is how far back in a video the next call may go. With `keep`, a large image goes through the cache."""
    if is_plain_image(file):
        return read_kept(file) if keep else read_image(file)
    return Picture(read_frame(file, frame, reach) if is_video(file) else read_dicom(file, frame), None, 1)


def pixel_hash(file: Path) -> str:
    """Return the SHA-256 of an upright image, whatever format and metadata it is saved with."""
    pixels = read(file, 0).pixels
    return hashlib.sha256(f"{pixels.shape}".encode() + pixels.tobytes()).hexdigest()
