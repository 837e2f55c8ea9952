"""Decodes each format with the library that reads it exactly, and takes decoders' warnings seriously."""

import contextlib
import importlib.util
import io
import math
import os
import re
import struct
import tempfile
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import BmpImagePlugin, Image, JpegImagePlugin, PpmImagePlugin, TiffImagePlugin

from taskzoo.io import tiff_header as tags
from taskzoo.io.image_layout import FLOAT32, UINT8, UINT16, BadImage, Layout, Source

cv2.setNumThreads(0)  # loader workers are the parallelism, and OpenCV's pool can hang after a fork

Pixels = NDArray[Any]

FLOAT_TOLERANCE = 1e-3
#: Some cameras leave a few bytes after the pixels. Many more mean that the decoder lost its way.
STRAY_JPEG_BYTES = 16
_DECODER_LINE = re.compile(
    r"libpng|\[ ?(WARN|ERROR)|JPEG|JFIF|SOS param|progression|Adobe|TIFF|Decode|tempfile"
)
_DAMAGE = re.compile(
    r"(?:Corrupt JPEG data|libpng error): (.*)"
    r"|(Premature end.*|Inconsistent progression|IDAT: inc.*)"
)
_LIBTIFF_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946)  # none, fax, LZW, JPEG, deflate, PackBits
_NEEDS_CODECS = "this kind of compressed TIFF needs one more package: pip install imagecodecs"
_stderr_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_stderr_lock.acquire, after_in_parent=_stderr_lock.release, after_in_child=_stderr_lock.release
    )


def decode(data: bytes, layout: Layout) -> tuple[Pixels, Pixels | None]:
    """Return the stored image as H x W x channels in the layout's depth, and its alpha if it has any."""
    with _decoder_messages() as messages:
        try:
            pixels = _DECODERS.get(layout.format, _with_opencv)(data, layout)
        except BadImage:
            raise
        except MemoryError:
            raise BadImage(f"its {layout.width:,} x {layout.height:,} pixels do not fit in memory") from None
        except Exception:  # on damaged data, decoders raise nearly anything
            pixels = None
    damage = next(filter(None, (_damage(message, data) for message in messages)), None)
    if pixels is None or damage or pixels.shape[:2] != (layout.height, layout.width):
        detail = f" ({damage})" if damage else ""
        raise BadImage(f"its {layout.format} data is damaged or cut off{detail}. Replace the file")
    pixels = pixels.reshape(layout.height, layout.width, -1)
    if pixels.dtype != layout.dtype or pixels.shape[2] < layout.channels:
        raise BadImage(f"its {layout.format} data does not match its header. Save it again as PNG or TIFF")
    alpha = None
    if layout.transparent_grey is not None:
        alpha = (pixels[..., 0] != layout.transparent_grey) * np.array(white(layout.dtype), layout.dtype)
    elif layout.has_alpha:
        has_plane = pixels.shape[2] in (2, 4)
        alpha = pixels[..., -1] if has_plane else np.full_like(pixels[..., 0], white(layout.dtype))
    return pixels[..., : layout.channels], alpha


def white(dtype: Any) -> int:
    """Return the value that stands for 1 in pixels of `dtype`."""
    return int(np.iinfo(dtype).max) if np.dtype(dtype).kind == "u" else 1


def _damage(message: str, data: bytes) -> str | None:
    if stray := re.search(r"([0-9]+) extraneous bytes before marker 0x(..)", message):
        count, is_in_pixels = int(stray[1]), stray[2] == "d9" or "d0" <= stray[2] <= "d7"
        is_padding = count <= STRAY_JPEG_BYTES or bytes(count) + b"\xff\xd9" in data
        return stray[0] if is_in_pixels and not is_padding else None
    found = _DAMAGE.search(message)
    return found and (found[1] or found[2])


@contextlib.contextmanager
def _decoder_messages() -> Iterator[list[str]]:
    """Collect what C libraries print. It is the only sign libjpeg gives that it made pixels up."""
    messages: list[str] = []
    with _stderr_lock, _scratch_file() as capture:
        saved = os.dup(2)
        try:
            os.dup2(capture.fileno(), 2)
            yield messages
        finally:
            os.dup2(saved, 2)
            os.close(saved)
        if capture.tell():
            capture.seek(0)
            for line in capture.read().decode(errors="replace").splitlines(keepends=True):
                if _DECODER_LINE.search(line):
                    messages.append(line.strip())
                elif line.strip() and threading.active_count() > 1:  # another thread's output
                    os.write(2, line.encode())


def _scratch_file() -> Any:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("decoder"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _with_opencv(data: bytes, _layout: Layout) -> Pixels | None:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    return None if pixels is None else _as_rgb(pixels)


def _as_rgb(pixels: Pixels) -> Pixels:
    """Undo OpenCV's channel order, in place where it can."""
    if pixels.ndim == 2 or pixels.shape[2] < 3:
        return pixels
    if pixels.dtype not in (UINT8, UINT16, FLOAT32):
        return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    code = cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA
    return cv2.cvtColor(pixels, code, pixels)


def _with_pillow(image: Image.Image, layout: Layout) -> Pixels:
    # Callers open a format's class directly: Image.open applies a pixel limit of its own.
    mode = ("L" if layout.channels == 1 else "RGB") + "A" * layout.has_alpha
    return np.array(image if image.mode == mode else image.convert(mode))


@contextlib.contextmanager
def _lenient_pillow() -> Iterator[None]:
    """Lift Pillow's pixel limit, which ours replaces, and mute its remarks on metadata."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def _jpeg(data: bytes, layout: Layout) -> Pixels | None:
    pixels = _with_opencv(data, layout)  # also for CMYK, as Pillow keeps quiet about damage
    if layout.stored_as == "CMYK" and pixels is not None:
        with _lenient_pillow():
            return _with_pillow(JpegImagePlugin.JpegImageFile(io.BytesIO(data)), layout)
    return pixels


def _bmp(data: bytes, layout: Layout) -> Pixels:
    return _with_pillow(BmpImagePlugin.BmpImageFile(io.BytesIO(data)), layout)


def _ppm(data: bytes, layout: Layout) -> Pixels | None:
    if layout.dtype == UINT8:
        return _with_pillow(PpmImagePlugin.PpmImageFile(io.BytesIO(data)), layout)
    pixels = _with_opencv(data, layout)
    if pixels is None or layout.white is None or pixels.max() > layout.white:
        return None
    return pixels if layout.white == 65535 else np.rint(pixels * (65535 / layout.white)).astype(UINT16)


def _tiff(data: bytes, layout: Layout) -> Pixels | None:
    page = tags.Directory(Source(data))
    bits, photometric = page.value(tags.BITS, 1), page.value(tags.PHOTOMETRIC, tags.BLACK_IS_ZERO)
    tile = page.value(tags.TILE_WIDTH, 1) * page.value(tags.TILE_HEIGHT, 1)
    if tile > max(2**24, 4 * layout.height * layout.width):
        raise BadImage("its TIFF header is damaged")
    if layout.orientation != 1:  # Pillow and OpenCV would each turn it in their own way
        code, offset, _ = page.locate(tags.ORIENTATION)
        upright = struct.pack(page.order + code, 1)
        data = data[:offset] + upright + data[offset + len(upright) :]

    pixels = _with_tifffile(data) if bits >= 8 and photometric != tags.YCBCR else None
    if pixels is None:
        if page.value(tags.COMPRESSION, 1) not in _LIBTIFF_COMPRESSIONS:
            raise BadImage(_NEEDS_CODECS)
        if bits <= 8:
            with _lenient_pillow():
                return _with_pillow(TiffImagePlugin.TiffImageFile(io.BytesIO(data)), layout)
        is_plain = photometric in (tags.BLACK_IS_ZERO, tags.RGB)
        is_planar = page.value(tags.PLANAR, 1) == 2 and page.value(tags.SAMPLES, 1) > 1
        if not is_plain or is_planar or (layout.has_alpha and layout.channels == 1):
            raise BadImage(_NEEDS_CODECS)
        if (pixels := _with_opencv(data, layout)) is None:
            return None
    pixels = pixels.reshape(layout.height, layout.width, page.value(tags.SAMPLES, 1))
    return _interpret_tiff(pixels, page, layout)


def _with_tifffile(data: bytes) -> Pixels | None:
    """Return the samples as stored, or None for a compression that tifffile has no codec for."""
    import tifffile

    logger = tifffile.logger()
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            page = file.pages.first
            is_built_in = page.compression in (1, 8, 32946) and page.predictor in (1, 2)
            if not (is_built_in or importlib.util.find_spec("imagecodecs")):
                return None
            if len(page.dataoffsets) < math.prod(page.chunked) or not all(page.databytecounts):
                raise BadImage("parts of its TIFF data are missing. Replace the file")
            pixels: Pixels = page.asarray(squeeze=False, maxworkers=1)  # planes, depth, H, W, samples
    finally:
        logger.disabled = was_disabled
    return np.moveaxis(pixels[:, 0], 0, -1)


def _interpret_tiff(pixels: Pixels, page: tags.Directory, layout: Layout) -> Pixels:
    photometric = page.value(tags.PHOTOMETRIC, tags.BLACK_IS_ZERO)
    if photometric == tags.PALETTE:
        palette = np.array(page.values(tags.COLOUR_MAP)).reshape(3, -1).T
        colours: Pixels = (palette >> 8 if palette.max() > 255 else palette).astype(UINT8)[pixels[..., 0]]
        return np.concatenate([colours, pixels[..., 1:]], 2)
    if layout.dtype == FLOAT32:
        pixels = _within_range(pixels).astype(FLOAT32, copy=False)
    top = white(layout.dtype)
    count = pixels.shape[2] - layout.has_alpha
    colours, alpha = pixels[..., :count], pixels[..., count:]
    if layout.has_alpha and page.value(tags.EXTRA_SAMPLES, tags.STRAIGHT) == tags.PREMULTIPLIED:
        colours = _rounded(colours / np.maximum(alpha / np.float32(top), 1e-9), layout.dtype)
    elif photometric not in (tags.WHITE_IS_ZERO, tags.CMYK):
        return pixels
    if photometric == tags.WHITE_IS_ZERO:
        colours = top - colours
    elif photometric == tags.CMYK:
        colours = _rounded((top - colours[..., :3]) * (1 - colours[..., 3:] / np.float32(top)), layout.dtype)
    return np.concatenate([colours, alpha], 2)


def _rounded(values: Pixels, dtype: np.dtype[Any]) -> Pixels:
    values = values.clip(0, white(dtype))
    return (values if dtype == FLOAT32 else np.rint(values)).astype(dtype)


def _within_range(pixels: Pixels) -> Pixels:
    low, high = float(pixels.min()), float(pixels.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        raise BadImage("its float pixels include NaN or infinity. Fill those in with values in 0..1")
    if low < -FLOAT_TOLERANCE or high > 1 + FLOAT_TOLERANCE:
        raise BadImage(
            f"its float pixels run from {low:g} to {high:g}, so black and white are not defined. "
            "Scale them to 0..1"
        )
    return pixels if low >= 0 and high <= 1 else pixels.clip(0, 1)


_DECODERS = {"JPEG": _jpeg, "BMP": _bmp, "PPM": _ppm, "TIFF": _tiff}
