"""One way to the pixels of an image, a DICOM file, or a frame of a video or of a TIFF stack."""

import base64
import hashlib
import math
import os
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taskzoo.core.data.seen import Content
from taskzoo.datamodules.keypoints.formats.values import fields
from taskzoo.datamodules.keypoints.geometry import Size
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.errors import DataError, import_extra
from taskzoo.io.cache import cached_array
from taskzoo.io.dicom import is_dicom, probe_dicom, read_dicom
from taskzoo.io.files import file_hash, file_version
from taskzoo.io.images import (
    IMAGE_SUFFIXES,
    Levels,
    Normalise,
    Picture,
    Pixels,
    probe_image,
    read_clipped,
    read_counts,
)
from taskzoo.io.images.kept import read_kept
from taskzoo.io.images.pixels import UINT16
from taskzoo.io.images.stacks import Stack, probe_stack
from taskzoo.io.text import read_json
from taskzoo.io.video import is_video, probe_video, read_frame

SECONDS_IN = {"s": 1, "sec": 1, "ms": 1e-3, "msec": 1e-3, "min": 60}


class Medium(NamedTuple):
    """What a file's header says."""

    size: Size  # upright
    orientation: int = 1  # the EXIF rotation that labels may have to follow
    seconds: Array | None = None  # each frame's time; None for a still


def is_plain_image(file: Path) -> bool:
    """Tell whether the file is one picture for `taskzoo.io.images`."""
    return not (is_video(file) or is_dicom_file(file) or stack_in(file))


def is_dicom_file(file: Path) -> bool:
    """The file's name decides where it can, which saves opening it."""
    return not (file.name.lower().endswith(IMAGE_SUFFIXES) or is_video(file)) and is_dicom(file)


def stack_in(file: Path) -> Stack | None:
    """Return a TIFF's planes if they lie along one axis, as a video's frames do."""
    stack = probe_stack(file)
    if stack and (len(stack.axes) > 1 or stack.axes == "C"):
        raise DataError(
            f"{file}: its planes lie along {stack.axes}. Save one channel and one slice over time."
        )
    return stack


def probe(file: Path) -> Medium:
    if is_plain_image(file):
        image = probe_image(image_in(file), name=str(file))
        return Medium((image.height, image.width), image.orientation)
    if stack := stack_in(file):
        return Medium(stack.plane[:2], seconds=np.arange(len(stack), dtype=np.float64) * _interval(stack))
    info = probe_video(file) if is_video(file) else probe_dicom(file)
    is_still = info.frames == 1 and not is_video(file)
    return Medium((info.height, info.width), seconds=None if is_still else info.seconds)


def _interval(stack: Stack) -> float:
    """Return the seconds between planes, or NaN. ImageJ's `fps` is only the speed of its player."""
    stated = stack.calibration.metadata if stack.calibration else {}
    step = stated.get("finterval", stated.get("TimeIncrement"))
    unit = SECONDS_IN.get(stated.get("tunit", stated.get("TimeIncrementUnit", "s")), math.nan)
    return step * unit if isinstance(step, int | float) and 0 < step < math.inf else math.nan


def times(video: Path) -> Array:
    """Return when each frame of a video or cine is shown."""
    seconds = probe(video).seconds
    return np.zeros(1) if seconds is None else seconds


def read(
    file: Path, frame: int = 0, reach: int = 0, keep: bool = False, normalise: Normalise | None = None
) -> Picture:
    """`reach` is how far back in a video the next call may go.

    An image keeps its counts unless it is to be normalised. Then, with `keep`, a large one goes through the cache.
    """
    if is_plain_image(file):
        image = image_in(file)
        if normalise is None:
            return read_counts(image, name=str(file))
        return (
            read_kept(file, normalise)
            if keep and image is file
            else read_clipped(image, normalise, name=str(file))
        )
    if stack := stack_in(file):
        return Picture(_plane(stack, frame, normalise), None, 1)
    return Picture(read_frame(file, frame, reach) if is_video(file) else read_dicom(file, frame), None, 1)


def _plane(stack: Stack, number: int, normalise: Normalise | None) -> Pixels:
    if normalise is None:
        return stack.read(number)
    if levels := stack.levels(number, normalise):
        return Levels.of_type(UINT16).to_counts(levels.to_unit(stack.read(number)))
    return stack.read_in_range(number)


def probe_frame(file: Path, frame: int, dataset: str | None) -> Size | None:
    """Return the size of a frame of a video, a cine or an HDF5 `dataset`, or None if it has no such frame."""
    if dataset is not None:
        video = _hdf5_video(file, dataset)
        return video.img_shape[:2] if frame >= 0 and video.has_frame(frame) else None
    medium = probe(file)
    return medium.size if 0 <= frame < (1 if medium.seconds is None else len(medium.seconds)) else None


def read_labelled(
    file: Path, frame: int, dataset: str | None, keep: bool = False, normalise: Normalise | None = None
) -> Pixels:
    """Return such a frame. With `keep` a video's goes through the cache, or each visit would decode from a keyframe."""
    if dataset is not None:
        try:
            pixels: Pixels = _hdf5_video(file, dataset).get_frame(frame)
        except (OSError, ValueError, LookupError, AttributeError):
            raise DataError(
                f"{file}: frame {frame} of {dataset} cannot be decoded. Export it again."
            ) from None
        return pixels[..., :3].copy()
    if keep and is_video(file):
        return cached_array([file], f"frame-{frame}", lambda: read_frame(file, frame))
    return read(file, frame, normalise=normalise).pixels


def _hdf5_video(file: Path, dataset: str) -> Any:
    return _opened(file.absolute(), dataset, file_version(file), os.getpid())


@lru_cache(maxsize=256)
def _opened(file: Path, dataset: str, *_: object) -> Any:
    """Return sleap-io's reader. It holds no file open, since loader workers fork and SLEAP may want to save."""
    reading = import_extra("sleap_io.io.video_reading", "sleap", f"Reading {file}")
    try:
        video = reading.HDF5Video(str(file), grayscale=False, keep_open=False, dataset=dataset or None)
        _ = video.img_shape
    except (OSError, ValueError, LookupError, TypeError):
        raise DataError(
            f"{file}: it holds no frames as {dataset}. Export it again with its images."
        ) from None
    return video


def frame_content(file: Path, frame: int, dataset: str | None) -> Content:
    """Say what a labelled frame shows. A package's bytes change with its labels, so there the pixels count."""
    if dataset is None:
        return file, frame
    try:
        return (_hash_of(read_labelled(file, frame, dataset)),)
    except DataError:  # its loader reports it
        return file.name, dataset, frame


def pixel_hash(file: Path) -> str:
    """Return the SHA-256 of an upright image, whatever format and metadata it is saved with, or of a video's bytes."""
    if is_plain_image(file) or probe(file).seconds is None:
        return _hash_of(read(file).pixels)
    return file_hash(file)


def _hash_of(pixels: Pixels) -> str:
    return hashlib.sha256(f"{pixels.shape}".encode() + pixels.tobytes()).hexdigest()


def image_in(file: Path) -> Path | bytes:
    """Return what `taskzoo.io.images` reads for a sample's file: a labelme file's image, or else the file itself."""
    if file.suffix.lower() != ".json":
        return file
    contents = read_json(file)
    try:
        return base64.b64decode(fields(contents, "the file")["imagedata"])
    except (KeyError, TypeError, ValueError):
        raise DataError(f"{file}: its imageData is no image in base64. Save it again in labelme.") from None
