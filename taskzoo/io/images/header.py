"""What each format's reader reports about a file before any pixel is decoded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from PIL import Image

from taskzoo.io.images.appearance import Appearance
from taskzoo.io.images.pixels import UINT8, Pixels


class BadImage(Exception):
    """Why an image cannot be used, and the fix. The caller adds the file's name."""


@dataclass(kw_only=True)
class Header:
    """An image as it is stored, before any rotation."""

    format: str
    height: int
    width: int
    channels: int
    dtype: np.dtype[Any] = UINT8
    has_alpha: bool = False
    orientation: int = 1
    #: `palette`, `CMYK` or `1 bit` where reading converts from one of these.
    stored_as: str | None = None
    is_animated: bool = False
    is_cut_off: bool = False
    #: Returns the pixels, colours first and alpha last. The file must still be open.
    decode: Callable[[], Pixels]
    #: Returns the profile and resolution as stored. The file must still be open.
    appearance: Callable[[], Appearance] = Appearance


def read_between(file: IO[bytes], start: int, stop: int) -> bytes:
    """Return the bytes from `start` up to `stop`, or as many as there are."""
    file.seek(start)
    return file.read(max(0, stop - start))  # without a count, the file would drop its buffer


def with_pillow(image: Image.Image, mode: str) -> Pixels:
    """Decode an image that Pillow has opened."""
    return np.array(image if image.mode == mode else image.convert(mode))


def palette_channels(colours: Pixels) -> int:
    """Return 1 if all the N x 3 `colours` of a palette are greys, and otherwise 3."""
    return 1 if (colours == colours[:, :1]).all() else 3
