"""Writes images in the format of a file's suffix."""

from pathlib import Path
from typing import Any

import cv2
import imagecodecs
import numpy as np
import tifffile
from numpy.typing import DTypeLike
from PIL import Image
from torch import Tensor

from taskzoo.errors import UserError
from taskzoo.io.files import atomic_write
from taskzoo.io.images.formats import IMAGE_SUFFIXES
from taskzoo.io.images.pixels import FLOAT32, UINT8, UINT16, Pixels, from_tensor


def write_image(
    path: str | Path, image: Tensor, dtype: DTypeLike = np.uint8, alpha: Tensor | None = None
) -> None:
    """Write C x H x W in 0..1, with an optional H x W or 1 x H x W alpha, in the format of the suffix."""
    write_pixels(path, from_tensor(image, dtype), None if alpha is None else from_tensor(alpha, dtype))


def write_pixels(path: str | Path, pixels: Pixels, alpha: Pixels | None = None) -> None:
    """Write H x W x (1 or 3) pixels atomically. A format that would lose their depth or alpha is refused."""
    suffix = Path(path).suffix.lower()
    pixels = np.atleast_3d(pixels)
    if pixels.shape[2] not in (1, 3) or pixels.dtype not in (UINT8, UINT16, FLOAT32):
        raise ValueError(f"Cannot write {pixels.shape[2]} channels of {pixels.dtype} as an image.")
    is_tiff = suffix in (".tif", ".tiff")
    holds_depth = pixels.dtype == UINT8 or (
        pixels.dtype == UINT16 and suffix in (".png", ".ppm", ".pgm", ".pnm")
    )
    holds_alpha = alpha is None or suffix in (".png", ".webp")
    if not (is_tiff or (suffix in IMAGE_SUFFIXES and suffix != ".pbm" and holds_depth and holds_alpha)):
        what = f"{pixels.dtype} pixels{'' if alpha is None else ' with alpha'}"
        raise UserError(f"{path}: {what} cannot be written as '{suffix}'. Use .tif, or .png up to 16 bits.")
    if alpha is not None:
        if alpha.dtype != pixels.dtype:
            raise ValueError(f"Alpha is {alpha.dtype}, but the pixels are {pixels.dtype}.")
        pixels = np.dstack([pixels, alpha.reshape(pixels.shape[:2])])
    try:
        with atomic_write(path, durable=False) as temporary:
            _encode(temporary, pixels)
    except OSError as error:
        raise UserError(f"{path}: the image could not be written ({error.strerror or error}).") from None


def _encode(path: Path, bands: Pixels) -> None:
    """Write H x W x (grey or RGB, then any alpha)."""
    suffix = path.suffix.lower()
    count = bands.shape[2]
    pixels = bands[..., 0] if count == 1 else bands
    if suffix == ".png":
        path.write_bytes(_as_png(pixels))
    elif suffix in (".tif", ".tiff"):
        tifffile.imwrite(
            path,
            pixels,
            photometric="rgb" if count > 2 else "minisblack",
            planarconfig="contig" if count > 1 else None,
            extrasamples=["unassalpha"] if count in (2, 4) else None,
            metadata=None,
        )
    elif pixels.dtype == UINT16:  # PPM, which Pillow writes in colour with 8 bits only
        path.write_bytes(cv2.imencode(".pnm", bands[..., ::-1])[1].data)
    else:
        options = {"lossless": True, "exact": True} if suffix == ".webp" else {"quality": 95}
        Image.fromarray(pixels).save(path, None, **options)


def _as_png(pixels: Pixels) -> bytes | bytearray:
    """Encode with imagecodecs, since neither OpenCV nor Pillow writes 16-bit grey with alpha."""
    # Its own estimate of the size is too small for narrow images. Pages that stay unused cost no memory.
    room: Any = np.empty(2 * pixels.nbytes + 2 * len(pixels) + 1024, UINT8).data
    pixels = pixels.ravel().reshape(pixels.shape)  # plain strides, also along an axis of length 1
    png = imagecodecs.PNG
    return imagecodecs.png_encode(pixels, strategy=png.STRATEGY.RLE, filter=png.FILTER.UP, out=room)
