"""Turns pixels and points upright, as an image's EXIF orientation asks."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import ExifTags, Image

from taskzoo.io.images.pixels import Pixels

#: For each EXIF orientation: whether to mirror x, then mirror y, then swap the two.
TURNS = {
    1: (False, False, False),
    2: (True, False, False),
    3: (True, True, False),
    4: (False, True, False),
    5: (False, False, True),
    6: (False, True, True),
    7: (True, True, True),
    8: (True, False, True),
}


def exif_in(metadata: dict[Any, Any], *tags: int) -> list[Any]:
    """Return these tags of the EXIF in Pillow's `info`. As in viewers, a broken block has none."""
    carrier = Image.Image()  # a PNG's own `getexif` would decode its pixels
    carrier.info = metadata
    try:
        return list(map(carrier.getexif().get, tags))
    except Exception:
        return [None] * len(tags)


def orientation_in(metadata: dict[Any, Any]) -> int:
    """Return the orientation in the EXIF or XMP of Pillow's `info`."""
    orientation = exif_in(metadata, ExifTags.Base.Orientation)[0] if metadata else 1
    return int(orientation) if orientation in TURNS else 1


def upright(pixels: Pixels, orientation: int) -> Pixels:
    """Return stored pixels as they are meant to be seen, in a contiguous array."""
    mirror_x, mirror_y, swap = TURNS[orientation]
    pixels = pixels[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]
    pixels = pixels.swapaxes(0, 1) if swap else pixels
    # A mirrored axis of length 1 counts as contiguous, yet keeps a negative stride that torch refuses.
    return pixels.copy() if mirror_x or mirror_y else np.ascontiguousarray(pixels)


def orient_points(xy: ArrayLike, orientation: int, stored_height: int, stored_width: int) -> NDArray[Any]:
    """Map points (... x 2; pixel centres are whole numbers) from the stored image to the upright one."""
    points = np.array(xy)
    points = points if points.dtype.kind == "f" else points.astype(np.float64)
    mirror_x, mirror_y, swap = TURNS[orientation]
    if mirror_x:
        points[..., 0] = stored_width - 1 - points[..., 0]
    if mirror_y:
        points[..., 1] = stored_height - 1 - points[..., 1]
    return points[..., ::-1].copy() if swap else points
