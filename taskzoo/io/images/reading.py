"""Reads an image from a file or from bytes, within the pixel limit, and says why one cannot be used.

Each function takes a path or a file's contents. `name` is what messages call the image, by default its path.
"""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps
from torch import Tensor

from taskzoo.errors import DataError
from taskzoo.io.files import unreadable
from taskzoo.io.images.appearance import Appearance, fill_hidden
from taskzoo.io.images.formats import read_header
from taskzoo.io.images.header import BadImage, Header
from taskzoo.io.images.levels import Levels, Normalise, find_levels
from taskzoo.io.images.orientation import TURNS, upright
from taskzoo.io.images.pixels import (
    FLOAT32,
    UINT8,
    UINT16,
    Pixels,
    from_tensor,
    to_tensor,
    white,
    with_channels,
)
from taskzoo.io.images.tiff import within_unit
from taskzoo.io.limits import check_pixels

# How the libraries word a feature that they lack, and an early end. Neither has an exception class.
_UNSUPPORTED = re.compile(r"unsupported|not supported|cannot handle|not a known|decompression bomb", re.I)
_CUT_OFF = re.compile(r"Truncated File Read|Reached EOF|file is truncated|unpack_from requires")
CUT_OFF_ADVICE = "the file is cut off. Download or copy it again"


class ImageInfo(NamedTuple):
    """What `read_image` will return, from the header. Sizes are those of the upright image."""

    height: int
    width: int
    channels: int
    dtype: np.dtype[Any]
    has_alpha: bool
    orientation: int


class Picture(NamedTuple):
    """An upright image. Colours are not multiplied by alpha, which has the same dtype."""

    pixels: Pixels  # H x W x (1 or 3); uint8, uint16, or float32 in 0..1
    alpha: Pixels | None  # H x W
    orientation: int  # the EXIF orientation that was applied


def probe_image(path: str | Path | bytes, *, name: str | None = None) -> ImageInfo:
    """Describe an image without decoding it. Catches empty, cut-off, oversized and ambiguous files."""
    with _opened(path, name) as header:
        _, _, swaps_sides = TURNS[header.orientation]
        size = (header.width, header.height) if swaps_sides else (header.height, header.width)
        return ImageInfo(*size, header.channels, header.dtype, header.has_alpha, header.orientation)


def read_image(path: str | Path | bytes, *, name: str | None = None) -> Picture:
    """Decode a whole image. Palette and CMYK become RGB, and depths below 8 bits become 8."""
    return read_normalised(path, "range", name=name)[0]


def read_counts(path: str | Path | bytes, *, name: str | None = None) -> Picture:
    """As `read_image`, but floats may have any range."""
    with _opened(path, name) as header:
        return _decode(header)


def read_normalised(
    path: str | Path | bytes, normalise: Normalise, *, name: str | None = None
) -> tuple[Picture, Levels | None]:
    """As `read_image`, but if `normalise` gives the image levels, its pixels are floats of about 0..1."""
    with _opened(path, name) as header:
        picture, levels = _with_levels(_decode(header), normalise)
    return picture if levels is None else picture._replace(pixels=levels.to_unit(picture.pixels)), levels


def read_clipped(path: str | Path | bytes, normalise: Normalise, *, name: str | None = None) -> Picture:
    """As `read_normalised`, for a network that takes nothing beyond 0..1. What has levels comes in 16 bits."""
    picture, levels = read_normalised(path, normalise, name=name)
    if levels is None:
        return picture
    alpha = None if picture.alpha is None else from_tensor(to_tensor(picture.alpha)[0], UINT16)
    return Picture(Levels.of_type(UINT16).to_counts(picture.pixels), alpha, picture.orientation)


def _with_levels(picture: Picture, normalise: Normalise) -> tuple[Picture, Levels | None]:
    levels = find_levels(picture.pixels, normalise)
    return picture if levels else picture._replace(pixels=within_unit(picture.pixels)), levels


def read_pixels(path: str | Path | bytes, channels: int = 3, *, name: str | None = None) -> Pixels:
    """Return H x W x `channels` in the file's depth. Alpha is dropped, and colour to grey is BT.601 luma."""
    return with_channels(read_image(path, name=name).pixels, channels)


def read_tensor(path: str | Path | bytes, channels: int = 3, *, name: str | None = None) -> Tensor:
    """Return an image as `channels` x H x W float32 in 0..1."""
    return to_tensor(read_pixels(path, channels, name=name))


def read_appearance(path: str | Path | bytes, *, name: str | None = None) -> Appearance:
    """Return the colour profile and resolution of the upright image, from its header."""
    with _opened(path, name) as header:
        appearance = header.appearance()
    _, _, swaps_sides = TURNS[header.orientation]
    return appearance._replace(dpi=appearance.dpi[::-1]) if swaps_sides and appearance.dpi else appearance


def read_as_shown(path: Path, normalise: Normalise = "range") -> tuple[Picture, Appearance]:
    """Read an image for an output that must look like it: without hidden colours, and CMYK by its profile.

    The pixels stay in the file's counts, and the appearance has any levels.
    """
    with _opened(path, None) as header:
        picture, levels = _with_levels(_decode(header), normalise)
    appearance = read_appearance(path)._replace(levels=levels)
    pixels = fill_hidden(picture.pixels, picture.alpha)
    if appearance.is_for_inks and pixels.dtype == UINT8 and picture.alpha is None:
        # Where the profile cannot be used, the plain formula stands, as in viewers. Pillow gets bytes,
        # since it scrambles a rotated TIFF that it maps from a path.
        with (
            contextlib.suppress(ImageCms.PyCMSError, OSError),
            Image.open(io.BytesIO(path.read_bytes())) as image,
        ):
            inks = io.BytesIO(appearance.profile or b"")
            profiles = ImageCms.ImageCmsProfile(inks), ImageCms.createProfile("sRGB")
            pixels = np.array(
                ImageCms.profileToProfile(ImageOps.exif_transpose(image), *profiles, outputMode="RGB")
            )
    return picture._replace(pixels=pixels), appearance


def image_facts(
    path: str | Path | bytes, normalise: Normalise = "range", *, name: str | None = None
) -> list[tuple[str, str]]:
    """Decode a whole image and return what `check` counts about it."""
    with _opened(path, name) as header:
        (pixels, alpha, orientation), levels = _with_levels(_decode(header), normalise)
    height, width, channels = pixels.shape
    depth = "float" if pixels.dtype == FLOAT32 else f"{8 * pixels.itemsize} bits"
    if levels is not None:
        depth += ", normalised by percentiles"
    elif pixels.dtype == UINT16 and pixels.max() < 2**12:
        depth = "16 bits, but no value above 4095 (nearly black)"
    colour = header.stored_as or ("grey" if channels == 1 else "RGB")
    facts = [
        ("size", f"{width} x {height}"),
        ("format", header.format),
        ("depth", "1 bit" if colour == "1 bit" else depth),
        ("colour", colour.replace("1 bit", "grey")),
    ]
    if alpha is not None:
        facts.append(("alpha", "opaque" if alpha.min() == white(alpha.dtype) else "partly transparent"))
    if orientation != 1:
        facts.append(("EXIF orientation", str(orientation)))
    return facts


@contextlib.contextmanager
def _opened(source: str | Path | bytes, name: str | None) -> Iterator[Header]:
    """Yield the header of an image that may be decoded."""
    name = name or ("<bytes>" if isinstance(source, bytes) else str(source))
    source = Path(source) if isinstance(source, str) else source
    with explained(name), io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        header = read_header(file)
        check_pixels(name, header.height, header.width)
        if header.is_animated:
            raise BadImage("it is an animation, not one image. Save each frame as its own file")
        if header.is_cut_off:
            raise BadImage(CUT_OFF_ADVICE)
        yield header


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn any failure to read the image `name` into a DataError."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # on damaged data, decoders raise nearly anything
        if isinstance(error, OSError) and error.errno:  # the libraries' own errors have no number
            raise unreadable(name, error) from None
        raise DataError(f"{name}: {_explain(error)}.") from None


def _explain(error: Exception) -> str:
    if isinstance(error, BadImage):
        return str(error)
    if isinstance(error, MemoryError):
        return "its pixels do not fit in memory. Cut it into smaller images"
    detail = " ".join(str(error).split())[:120] or type(error).__name__
    if _CUT_OFF.search(detail):
        return CUT_OFF_ADVICE
    if isinstance(error, NotImplementedError) or _UNSUPPORTED.search(detail):
        return f"this kind of image cannot be read ({detail}). Save it again as PNG or a plain TIFF"
    return f"the image is damaged or cut off ({detail}). Replace the file"


def _decode(header: Header) -> Picture:
    bands = np.atleast_3d(header.decode())
    height, width, count = bands.shape
    is_as_stated = (height, width, bands.dtype) == (header.height, header.width, header.dtype)
    if not is_as_stated or count < header.channels + header.has_alpha:
        raise ValueError("its pixels do not match its header")
    pixels = upright(bands[..., : header.channels], header.orientation)
    alpha = upright(bands[..., -1], header.orientation) if header.has_alpha else None
    return Picture(pixels, alpha, header.orientation)
