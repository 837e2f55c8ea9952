"""Writes images in the format of a file's suffix."""

import io
import struct
import zlib
from pathlib import Path
from typing import IO, Any

import cv2
import imagecodecs
import numpy as np
import tifffile
from numpy.typing import DTypeLike
from PIL import Image
from torch import Tensor

from taskzoo.errors import UserError
from taskzoo.io.files import atomic_write
from taskzoo.io.images.appearance import INCHES_PER_METRE, Appearance
from taskzoo.io.images.formats import IMAGE_SUFFIXES, LATER_SUFFIXES
from taskzoo.io.images.pixels import FLOAT32, UINT8, UINT16, Pixels, from_tensor

_WRITTEN = frozenset(IMAGE_SUFFIXES) - {".pbm", *LATER_SUFFIXES}
#: A PNG's signature and its first chunk take this many bytes.
_PNG_HEAD = 33


def write_image(
    path: str | Path,
    image: Tensor,
    dtype: DTypeLike = np.uint8,
    alpha: Tensor | None = None,
    appearance: Appearance | None = None,
) -> None:
    """Write C x H x W in 0..1, with an optional H x W or 1 x H x W alpha, in the format of the suffix.

    If `appearance` has levels, the file gets their counts and their type.
    """
    if appearance and appearance.levels:
        pixels = appearance.levels.to_counts(image.detach().float().nan_to_num().movedim(0, -1).cpu().numpy())
    else:
        pixels = from_tensor(image, dtype)
    write_pixels(path, pixels, None if alpha is None else from_tensor(alpha, pixels.dtype), appearance)


def write_pixels(
    path: str | Path, pixels: Pixels, alpha: Pixels | None = None, appearance: Appearance | None = None
) -> None:
    """Write H x W x (1 or 3) pixels atomically. A format that would lose their depth or alpha is refused.

    The file takes as much of `appearance` as its format holds.
    """
    suffix = Path(path).suffix.lower()
    pixels = np.atleast_3d(pixels)
    if pixels.shape[2] not in (1, 3) or pixels.dtype not in (UINT8, UINT16, FLOAT32):
        raise ValueError(f"Cannot write {pixels.shape[2]} channels of {pixels.dtype} as an image.")
    is_tiff = suffix in (".tif", ".tiff")
    holds_depth = pixels.dtype == UINT8 or (
        pixels.dtype == UINT16 and suffix in (".png", ".ppm", ".pgm", ".pnm")
    )
    holds_alpha = alpha is None or suffix in (".png", ".webp")
    if not (is_tiff or (suffix in _WRITTEN and holds_depth and holds_alpha)):
        what = f"{pixels.dtype} pixels{'' if alpha is None else ' with alpha'}"
        raise UserError(f"{path}: {what} cannot be written as '{suffix}'. Use .tif, or .png up to 16 bits.")
    if alpha is not None:
        if alpha.dtype != pixels.dtype:
            raise ValueError(f"Alpha is {alpha.dtype}, but the pixels are {pixels.dtype}.")
        pixels = np.dstack([pixels, alpha.reshape(pixels.shape[:2])])
    try:
        with atomic_write(path, durable=False) as temporary, temporary.open("wb") as file:
            _encode(_Checked(file), suffix, pixels, appearance or Appearance())
    except OSError as error:
        raise UserError(f"{path}: the image could not be written ({error.strerror or error}).") from None


class _Checked(io.RawIOBase):
    """A file without its descriptor. NumPy and Pillow would write to that, and overlook a full disk."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    def write(self, data: Any) -> int:
        return self.file.write(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.file.seek(offset, whence)


def _encode(file: Any, suffix: str, bands: Pixels, appearance: Appearance) -> None:
    """Write H x W x (grey or RGB, then any alpha)."""
    count = bands.shape[2]
    pixels = bands[..., 0] if count == 1 else bands
    profile = appearance.profile_for(3 if count > 2 or suffix == ".webp" else 1)
    dpi = appearance.dpi if appearance.dpi and max(appearance.dpi) * INCHES_PER_METRE < 2**31 else None
    if suffix == ".png":
        png = memoryview(_as_png(pixels))
        file.writelines([png[:_PNG_HEAD], _png_chunks(profile, dpi), appearance.png_chunks, png[_PNG_HEAD:]])
    elif suffix in (".tif", ".tiff"):
        described: dict[str, Any] = {"metadata": None, "resolution": dpi}
        is_plain = count == 1 or (count == 3 and pixels.dtype == UINT8)  # ImageJ has no other kinds
        if (calibration := appearance.calibration) and (is_plain or calibration.dialect == "ome"):
            described |= calibration.as_keywords("YXS" if count > 1 else "YX")
        tifffile.imwrite(
            file,
            pixels,
            photometric="rgb" if count > 2 else "minisblack",
            planarconfig="contig" if count > 1 else None,
            extrasamples=["unassalpha"] if count in (2, 4) else None,
            iccprofile=profile,
            **described,
        )
    elif pixels.dtype == UINT16:  # PPM, which Pillow writes in colour with 8 bits only
        file.write(cv2.imencode(".pnm", bands[..., ::-1])[1].data)
    else:
        options: dict[str, Any] = {"lossless": True, "exact": True} if suffix == ".webp" else {"quality": 95}
        options |= {name: value for name, value in (("icc_profile", profile), ("dpi", dpi)) if value}
        Image.fromarray(pixels).save(file, Image.registered_extensions()[suffix], **options)


def _png_chunks(profile: bytes | None, dpi: tuple[float, float] | None) -> bytes:
    chunks = []
    if profile:
        chunks.append(b"iCCP" + b"ICC profile\0\0" + zlib.compress(profile))
    if dpi:
        chunks.append(b"pHYs" + struct.pack(">II?", *(round(each * INCHES_PER_METRE) for each in dpi), True))
    return b"".join((len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks)


def _as_png(pixels: Pixels) -> bytes | bytearray:
    """Encode with imagecodecs, since neither OpenCV nor Pillow writes 16-bit grey with alpha."""
    # Its own estimate of the size is too small for narrow images. Pages that stay unused cost no memory.
    room: Any = np.empty(2 * pixels.nbytes + 2 * len(pixels) + 1024, UINT8).data
    pixels = pixels.ravel().reshape(pixels.shape)  # plain strides, also along an axis of length 1
    png = imagecodecs.PNG
    return imagecodecs.png_encode(pixels, strategy=png.STRATEGY.RLE, filter=png.FILTER.UP, out=room)
