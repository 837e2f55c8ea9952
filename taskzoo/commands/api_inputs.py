"""Turns what `taskzoo.predict` is given into paths, so that an image in memory is read just as its file would be."""

import contextlib
import io
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import tifffile
from PIL import Image
from torch import Tensor

from taskzoo.commands.predict import input_path
from taskzoo.core.data import AnyData
from taskzoo.errors import UserError
from taskzoo.io.images import Pixels
from taskzoo.io.memory import in_memory

#: The readers go by a file's contents, so the suffix only has to be an image's.
SUFFIXES = {b"\xff\xd8": ".jpg", b"II": ".tif", b"MM": ".tif"}


@runtime_checkable
class ChecksArrays(Protocol):
    """A DataModule that reads some of its files otherwise than as pictures, which arrays cannot stand in for."""

    def check_arrays(self, arrays: Sequence[Pixels]) -> None:
        """Raise UserError if these would not give the result of the files that they come from."""


@contextlib.contextmanager
def as_paths(inputs: Iterable[Any], data: AnyData) -> Iterator[list[Path]]:
    """Yield a path for each input that `data` can read. Only a user's own DataModule needs files on the disk."""
    sources = list(_one_by_one(inputs))
    if isinstance(data, ChecksArrays):
        data.check_arrays([each for each in sources if isinstance(each, np.ndarray)])
    files = {}
    for position, source in enumerate(sources):
        if not isinstance(source, Path):
            contents = _encoded(source)
            sources[position] = name = f"{position:05d}{SUFFIXES.get(contents[:2], '.png')}"
            files[name] = contents
    if files and data.is_built_in and data.num_workers:
        data.num_workers = "auto"  # a thread, since other processes may not see this one's memory
    with (in_memory if data.is_built_in or not files else _on_disk)(files) as folder:
        yield [each if isinstance(each, Path) else folder / each for each in sources]


@contextlib.contextmanager
def _on_disk(files: Mapping[str, bytes]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for name, contents in files.items():
            Path(folder, name).write_bytes(contents)
        yield Path(folder)


def _one_by_one(inputs: Iterable[Any]) -> Iterator[Any]:
    for each in inputs:
        if isinstance(each, str | Path):
            yield input_path(each)
        elif isinstance(each, bytes | bytearray | memoryview | Image.Image):
            yield each
        elif isinstance(each, list | tuple | Iterator) or getattr(each, "ndim", 0) == 4:
            yield from _one_by_one(each)
        else:
            yield _as_pixels(each)


def _as_pixels(image: Any) -> Pixels:
    if isinstance(image, Tensor):
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image
        image = image.movedim(0, -1) if image.ndim == 3 else image
    pixels = np.asarray(image)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if (
        pixels.ndim != 3
        or pixels.shape[2] not in (1, 3)
        or pixels.dtype.name not in ("uint8", "uint16", "float32", "float64")
        or not pixels.size
    ):
        raise UserError(
            f"Cannot read an input of shape {pixels.shape} and type {pixels.dtype}. Give a path, a file's bytes, a "
            "PIL image, an H x W x (1 or 3) array of uint8, uint16 or floats in 0..1, or a C x H x W tensor. "
            "A stack of them has four axes."
        )
    if np.ma.is_masked(image):
        raise UserError(
            "An input array has masked values, which a picture cannot. Fill them, or give its file."
        )
    return pixels.astype(np.float32) if pixels.dtype.kind == "f" else pixels


def _encoded(image: Any) -> bytes:
    """Return an image as a file's bytes. An uncompressed TIFF costs no more than a copy."""
    file = io.BytesIO()
    if isinstance(image, Image.Image):
        image.save(file, "TIFF", exif=image.getexif(), compression="raw")
    elif isinstance(image, np.ndarray):
        is_grey = image.shape[2] == 1
        photometric = "minisblack" if is_grey else "rgb"
        tifffile.imwrite(file, image[..., 0] if is_grey else image, photometric=photometric, metadata=None)
    else:
        return bytes(image)
    return file.getvalue()
