"""Reads images upright and in their own depth, whatever their name says, and writes them back."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor

from taskzoo.errors import DataError, UserError
from taskzoo.io.files import atomic_write, unreadable
from taskzoo.io.image_decoders import Pixels, decode, white
from taskzoo.io.image_encoders import encode
from taskzoo.io.image_headers import read_layout
from taskzoo.io.image_layout import FLOAT32, HEAD_BYTES, UINT8, UINT16, BadImage, CutOff, Layout, Source
from taskzoo.io.limits import check_pixels

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
)
LUMA = (0.299, 0.587, 0.114)  # BT.601
_BLOCK_VALUES = 2**22
# For each EXIF orientation: whether to mirror x, then mirror y, then swap the two.
_TURNS = {
    1: (False, False, False),
    2: (True, False, False),
    3: (True, True, False),
    4: (False, True, False),
    5: (False, False, True),
    6: (False, True, True),
    7: (True, True, True),
    8: (True, False, True),
}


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


def probe_image(path: str | Path) -> ImageInfo:
    """Read the header and the last bytes only. Catches empty, cut-off, oversized and ambiguous files."""
    layout, _ = _open(path, whole=False)
    height, width = layout.height, layout.width
    if _TURNS[layout.orientation][2]:
        height, width = width, height
    return ImageInfo(height, width, layout.channels, layout.dtype, layout.has_alpha, layout.orientation)


def _open(path: str | Path, whole: bool) -> tuple[Layout, bytes]:
    try:
        with open(path, "rb", buffering=0) as file:
            head = file.read(HEAD_BYTES)
            size = file.seek(0, os.SEEK_END)
            layout = read_layout(Source(head, size, file))
            check_pixels(path, layout.height, layout.width)
            if layout.is_cut_off:
                raise CutOff
            if whole and size > len(head):
                file.seek(0)
                return layout, file.readall()
            return layout, head
    except OSError as error:
        raise unreadable(path, error) from None
    except BadImage as error:
        raise DataError(f"{path}: {error}.") from None


def read_image(path: str | Path) -> Picture:
    """Decode a whole image. Palette and CMYK become RGB, and depths below 8 bits become 8."""
    return _read(path)[0]


def _read(path: str | Path) -> tuple[Picture, Layout]:
    layout, data = _open(path, whole=True)
    try:
        pixels, alpha = decode(data, layout)
    except BadImage as error:
        raise DataError(f"{path}: {error}.") from None
    turn = layout.orientation
    return Picture(_upright(pixels, turn), None if alpha is None else _upright(alpha, turn), turn), layout


def _upright(pixels: Pixels, orientation: int) -> Pixels:
    mirror_x, mirror_y, swap = _TURNS[orientation]
    pixels = pixels[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]
    pixels = pixels.swapaxes(0, 1) if swap else pixels
    # A mirrored axis of length 1 counts as contiguous, yet keeps a negative stride that torch refuses.
    return pixels.copy() if mirror_x or mirror_y else np.ascontiguousarray(pixels)


def orient_points(xy: ArrayLike, orientation: int, stored_height: int, stored_width: int) -> NDArray[Any]:
    """Map points (... x 2; pixel centres are whole numbers) from the stored image to the upright one."""
    points = np.array(xy)
    points = points if points.dtype.kind == "f" else points.astype(np.float64)
    mirror_x, mirror_y, swap = _TURNS[orientation]
    if mirror_x:
        points[..., 0] = stored_width - 1 - points[..., 0]
    if mirror_y:
        points[..., 1] = stored_height - 1 - points[..., 1]
    return points[..., ::-1].copy() if swap else points


def read_pixels(path: str | Path, channels: int = 3) -> Pixels:
    """Return H x W x `channels` in the file's depth. Alpha is dropped, and colour to grey is BT.601 luma."""
    return with_channels(read_image(path).pixels, channels)


def with_channels(pixels: Pixels, channels: int) -> Pixels:
    """Convert H x W x (1 or 3) pixels to 1 or 3 channels in the same depth."""
    if channels not in (1, 3):
        raise UserError(f"Images are read as 1 channel (grey) or 3 (RGB), not {channels}.")
    if pixels.shape[2] == channels:
        return pixels
    if channels == 3:
        return np.repeat(pixels, 3, axis=2)
    return cv2.cvtColor(np.ascontiguousarray(pixels), cv2.COLOR_RGB2GRAY)[..., None]


def to_tensor(pixels: Pixels) -> Tensor:
    """Return H x W x C (or H x W) pixels as a new C x H x W float32 tensor in 0..1."""
    planes = pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)
    values = np.empty(planes.shape, np.float32)
    np.divide(planes, np.float32(white(pixels.dtype)), out=values, casting="unsafe")
    return torch.from_numpy(values)


def read_tensor(path: str | Path, channels: int = 3) -> Tensor:
    """Return an image as `channels` x H x W float32 in 0..1."""
    return to_tensor(read_pixels(path, channels))


def from_tensor(image: Tensor, dtype: DTypeLike = np.uint8) -> Pixels:
    """Return C x H x W (or H x W) in 0..1 as H x W x C (or H x W) of `dtype`, clamped and rounded."""
    source = image.detach().permute(1, 2, 0) if image.ndim == 3 else image.detach()
    pixels = np.empty(source.shape, dtype)
    step = max(1, _BLOCK_VALUES // max(1, source[:1].numel()))  # a whole float copy could be gigabytes
    for top in range(0, len(source), step):
        values = source[top : top + step].float().nan_to_num().clamp_(0, 1)
        if pixels.dtype.kind == "u":
            values.mul_(white(dtype)).round_()
        pixels[top : top + step] = values.cpu().numpy()
    return pixels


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
    if alpha is not None and alpha.dtype != pixels.dtype:
        raise ValueError(f"Alpha is {alpha.dtype}, but the pixels are {pixels.dtype}.")
    planes = [pixels] if alpha is None else [pixels, alpha.reshape(*pixels.shape[:2], 1)]
    try:
        with atomic_write(path, durable=False) as temporary:
            encode(temporary, planes)
    except OSError as error:
        raise UserError(f"{path}: the image could not be written ({error.strerror or error}).") from None


def image_facts(path: str | Path) -> list[tuple[str, str]]:
    """Decode a whole image and return what `check` counts about it."""
    (pixels, alpha, orientation), layout = _read(path)
    height, width, channels = pixels.shape
    depth = "float" if pixels.dtype == FLOAT32 else f"{8 * pixels.itemsize} bits"
    if pixels.dtype == UINT16 and pixels.max() < 2**12:
        depth = "16 bits, but no value above 4095 (nearly black)"
    colour = layout.stored_as or ("grey" if channels == 1 else "RGB")
    facts = [
        ("size", f"{width} x {height}"),
        ("format", layout.format),
        ("depth", "1 bit" if colour == "1 bit" else depth),
        ("colour", colour.replace("1 bit", "grey")),
    ]
    if alpha is not None:
        facts.append(("alpha", "opaque" if alpha.min() == white(alpha.dtype) else "partly transparent"))
    if orientation != 1:
        facts.append(("EXIF orientation", str(orientation)))
    return facts
