"""What each format's reader reports about a file before any pixel is decoded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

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


def palette_channels(colours: Pixels) -> int:
    """Return 1 if all the N x 3 `colours` of a palette are greys, and otherwise 3."""
    return 1 if (colours == colours[:, :1]).all() else 3
