"""What each format's reader reports about a file before any pixel is decoded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFile

from taskzoo.io.images.appearance import Appearance, appearance_in
from taskzoo.io.images.orientation import orientation_in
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


def pillow_header(image: ImageFile.ImageFile, format: str) -> Header:
    """Describe an image as Pillow opened it. A format's reader then corrects what Pillow gets wrong for it."""
    is_animated = getattr(image, "is_animated", False)
    channels = 1 if Image.getmodebase(image.mode) == "L" else 3
    stored_as = {"1": "1 bit", "CMYK": "CMYK"}.get(image.mode)
    if image.palette:
        entry, palette = image.palette.getdata()  # `entry` is RGB, BGRX or the like
        channels = palette_channels(np.frombuffer(palette, UINT8).reshape(-1, len(entry))[:, :3])
        stored_as = "palette" if channels == 3 else None
    mode = ("L" if channels == 1 else "RGB") + "A" * image.has_transparency_data
    return Header(
        format=format,
        height=image.height,
        width=image.width,
        channels=channels,
        has_alpha=image.has_transparency_data,
        orientation=orientation_in(image.info),
        stored_as=stored_as,
        is_animated=is_animated,
        decode=lambda: np.array(image if image.mode == mode else image.convert(mode)),
        appearance=lambda: appearance_in(image.info),
    )


def lacks_marker(file: IO[bytes], marker: bytes, start: int, size: int) -> bool:
    """Tell whether an end marker is missing after `start`. It need not be last: phones append videos."""
    return all(marker not in read_between(file, each, size) for each in (max(start, size - 64), start))


def palette_channels(colours: Pixels) -> int:
    """Return 1 if all the N x 3 `colours` of a palette are greys, and otherwise 3."""
    return 1 if (colours == colours[:, :1]).all() else 3
