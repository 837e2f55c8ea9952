"""Reads TIFF directories, which is also how EXIF is stored. tifffile takes ten times as long to."""

import operator
import struct
from typing import Any

import numpy as np

from taskzoo.io.image_layout import FLOAT32, UINT8, UINT16, BadImage, CutOff, Layout, Source

SUBFILE_TYPE, WIDTH, HEIGHT, BITS, COMPRESSION, PHOTOMETRIC, DESCRIPTION = 254, 256, 257, 258, 259, 262, 270
STRIP_OFFSETS, ORIENTATION, SAMPLES, STRIP_BYTES, PLANAR, COLOUR_MAP = 273, 274, 277, 279, 284, 320
TILE_WIDTH, TILE_HEIGHT, TILE_OFFSETS, TILE_BYTES, EXTRA_SAMPLES, SAMPLE_FORMAT = 322, 323, 324, 325, 338, 339
IMAGE_DEPTH, DNG_VERSION = 32997, 50706
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, PALETTE, CMYK, YCBCR = 0, 1, 2, 3, 5, 6
PREMULTIPLIED, STRAIGHT = 1, 2

_COLOURS = {WHITE_IS_ZERO: 1, BLACK_IS_ZERO: 1, RGB: 3, PALETTE: 1, CMYK: 4, YCBCR: 3}
_INTEGERS = {1: "B", 2: "B", 3: "H", 4: "I", 8: "h", 9: "i", 16: "Q"}
_MOST_PAGES = 64


class Directory:
    """The integer tags of one page."""

    def __init__(self, source: Source, offset: int | None = None) -> None:
        self.source = source
        self.order = {b"II": "<", b"MM": ">"}[source.at(0, 2)]
        is_big = b"+" in source.at(2, 2)
        self.pointer, counter, self.inline = ("Q", "Q", 8) if is_big else ("I", "H", 4)
        if offset is None:
            (offset,) = self._unpack(self.pointer, self.inline)
        (count,) = self._unpack(counter, offset)
        if count > 4096:
            raise BadImage("its TIFF header is damaged")
        start, step = offset + struct.calcsize(counter), 4 + 2 * self.inline
        table = struct.iter_unpack(f"{self.order}HH{self.pointer * 2}", source.at(start, count * step))
        self.entries = {row[0]: (*row[1:], start + index * step) for index, row in enumerate(table)}
        self._end = start + count * step

    def _unpack(self, code: str, offset: int, count: int = 1) -> tuple[int, ...]:
        data = self.source.at(offset, count * struct.calcsize(self.order + code))
        return struct.unpack(f"{self.order}{count}{code}", data)

    def locate(self, tag: int) -> tuple[str, int, int]:
        """Return the struct code, the file offset and the count of a tag's values."""
        kind, count, pointer, entry = self.entries[tag]
        is_inline = count * struct.calcsize(self.order + _INTEGERS[kind]) <= self.inline
        return _INTEGERS[kind], entry + 4 + self.inline if is_inline else pointer, count

    def values(self, tag: int, default: tuple[int, ...] = ()) -> tuple[int, ...]:
        return self._unpack(*self.locate(tag)) if tag in self.entries else default

    def value(self, tag: int, default: int) -> int:
        return self.values(tag, (default,))[0]

    def following(self) -> "Directory | None":
        (offset,) = self._unpack(self.pointer, self._end)
        return Directory(self.source, offset) if offset else None


def exif_orientation(exif: bytes) -> int:
    """Return the orientation in an EXIF block. Like viewers, take a broken or absent one as upright."""
    try:
        orientation = Directory(Source(exif.removeprefix(b"Exif\0\0"))).value(ORIENTATION, 1)
    except (BadImage, LookupError, struct.error):
        return 1
    return orientation if 1 <= orientation <= 8 else 1


def read_tiff(source: Source) -> Layout:
    page = Directory(source)
    _check_single(page)
    offsets = page.values(TILE_OFFSETS) or page.values(STRIP_OFFSETS)
    sizes = page.values(TILE_BYTES) or page.values(STRIP_BYTES)
    if not offsets or len(offsets) != len(sizes):
        raise BadImage("its TIFF header is damaged")
    if max(map(operator.add, offsets, sizes)) > source.size:
        raise CutOff

    photometric, samples = page.value(PHOTOMETRIC, BLACK_IS_ZERO), page.value(SAMPLES, 1)
    if photometric not in _COLOURS or DNG_VERSION in page.entries:
        raise BadImage("it is a camera raw file, or in a colour space such as Lab. Save it as RGB or grey")
    extra, has_alpha = samples - _COLOURS[photometric], False
    if extra == 1:
        has_alpha = page.value(EXTRA_SAMPLES, STRAIGHT) in (PREMULTIPLIED, STRAIGHT)
    if extra != has_alpha:
        raise BadImage(
            f"it has {samples} bands that are not marked as grey, RGB or CMYK with or without alpha. "
            "Save the bands you want as a grey or RGB image"
        )

    bits, kind = page.value(BITS, 1), page.value(SAMPLE_FORMAT, 1)
    dtype: np.dtype[Any]
    if kind == 3 and bits in (16, 32, 64):
        dtype = FLOAT32
    elif kind in (1, 4) and bits in (1, 2, 4, 8, 16) and len(set(page.values(BITS, (1,)))) == 1:
        dtype = UINT16 if bits == 16 and photometric != PALETTE else UINT8
    else:
        name = {1: "integers", 2: "signed integers"}.get(kind, "numbers of an unusual kind")
        raise BadImage(
            f"its pixels are {bits}-bit {name}, so black and white are not defined. "
            "Save it as unsigned 8 or 16 bits, or as floats in 0..1"
        )

    channels = 1 if photometric in (WHITE_IS_ZERO, BLACK_IS_ZERO) else 3
    if photometric == PALETTE:
        colours = page.values(COLOUR_MAP)
        if len(colours) != 3 << bits:
            raise BadImage("its palette is damaged")
        channels = 1 if colours == colours[: 1 << bits] * 3 else 3
    orientation = page.value(ORIENTATION, 1)
    return Layout(
        "TIFF",
        page.value(HEIGHT, 0),
        page.value(WIDTH, 0),
        channels,
        dtype,
        has_alpha,
        orientation if 1 <= orientation <= 8 else 1,
        {PALETTE: "palette", CMYK: "CMYK"}.get(photometric, "1 bit" if bits == 1 else None),
    )


def _check_single(first: Directory) -> None:
    """Refuse a stack. Thumbnails, overviews and masks after the image do not count as pages."""
    if first.value(SUBFILE_TYPE, 0) & 1:
        raise BadImage("its first page is only a preview, as in a camera raw file. Save it as a plain TIFF")
    is_stack = first.value(IMAGE_DEPTH, 1) > 1
    if DESCRIPTION in first.entries:  # ImageJ gives a large stack one directory
        _, offset, count = first.locate(DESCRIPTION)
        text = first.source.at(offset, min(count, 64))
        is_stack |= text.startswith(b"ImageJ=") and b"\nimages=" in text and b"\nimages=1\n" not in text
    page: Directory | None = first
    for _ in range(_MOST_PAGES):
        if is_stack or page is None:
            break
        page = page.following()
        is_stack = page is not None and not page.value(SUBFILE_TYPE, 0) & 0b101
    if is_stack:
        raise BadImage("it is a stack of several pages, not one image. Save each page as its own file")
