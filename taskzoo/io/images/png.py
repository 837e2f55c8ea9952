"""Reads PNG. Pillow reduces 16-bit colour to 8 bits, and finds a late EXIF block only by decoding the pixels."""

import contextlib
import re
import struct
import zlib
from typing import IO

import cv2
import imagecodecs
import numpy as np
from PIL import PngImagePlugin

from taskzoo.io.images.appearance import INCHES_PER_METRE, PNG_COLOUR_CHUNKS, Appearance, as_dpi
from taskzoo.io.images.header import BadImage, Header, lacks_marker, palette_channels, read_between
from taskzoo.io.images.orientation import orientation_in
from taskzoo.io.images.pixels import UINT8, UINT16, Pixels

#: The largest ICC profile that is kept. A printer's has a few megabytes.
PROFILE_BYTES = 2**24
PNG_START = b"\x89PNG\r\n\x1a\n"
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


def open_png(file: IO[bytes], size: int) -> Header:
    # Pillow's image class refuses a whole file for one oversized profile or comment, so its chunk reader is used.
    chunks = PngImagePlugin.PngStream(file)
    essential = PNG_START
    places = {}
    file.seek(len(PNG_START))
    kind, start, length = chunks.read()
    if kind == b"CgBI":
        raise BadImage("it is Apple's variant of PNG, as in iOS apps. Save it again as a standard PNG")
    while kind != b"IDAT":
        places[kind] = start - 8, start + length + 4
        _parse_png_chunk(chunks, kind, start, length)
        if kind in (b"IHDR", b"PLTE", b"tRNS"):
            essential += read_between(file, *places[kind])
        file.seek(start + length + 4)
        kind, start, length = chunks.read()
    pixels_at = start - 8
    tail_at = max(pixels_at, size - 4096)
    tail = read_between(file, tail_at, size)
    # eXIf, tEXt, zTXt and iTXt may follow the pixels. The pattern starts at their shared X, which is quicker.
    for found in re.finditer(rb"X(?:(?<=eX)If|(?<=tEX|zTX|iTX)t)", tail):
        file.seek(tail_at + found.end() - 8)
        kind, start, length = chunks.read()
        if start + length < size:
            _parse_png_chunk(chunks, kind, start, length)

    mode = chunks.im_mode
    is_grey = chunks.im_rawmode.startswith(("1", "L", "I"))
    has_key = "transparency" in chunks.im_info
    channels = 1 if is_grey else 3
    if chunks.im_palette:
        channels = palette_channels(np.frombuffer(chunks.im_palette[1], UINT8).reshape(-1, 3))

    def decode() -> Pixels:
        file.seek(pixels_at)
        chunks.verify()  # checksums come first, as imagecodecs leaks the image's memory when it fails
        data = essential + read_between(file, pixels_at, size)  # libpng would warn about any odd profile
        # imagecodecs warns about every interlaced file, and OpenCV ignores a transparent grey.
        if "interlace" in chunks.im_info and not (is_grey and has_key):
            return _with_opencv(data)
        return imagecodecs.png_decode(data)

    return Header(
        format="PNG",
        height=chunks.im_size[1],
        width=chunks.im_size[0],
        channels=channels,
        dtype=UINT16 if ";16" in chunks.im_rawmode else UINT8,
        has_alpha=has_key or mode.endswith("A"),
        orientation=orientation_in(chunks.im_info),
        stored_as={"P": "palette", "1": "1 bit"}.get(mode),
        is_animated=(chunks.im_n_frames or 1) > 1,
        is_cut_off=lacks_marker(file, _PNG_END, pixels_at, size),
        decode=decode,
        appearance=lambda: _png_appearance(file, places),
    )


def _png_appearance(file: IO[bytes], places: dict[bytes, tuple[int, int]]) -> Appearance:
    """Read the chunks at these places. As in viewers, a broken one counts as absent."""
    stored = {
        kind: read_between(file, *places.get(kind, (0, 0))) for kind in (b"iCCP", b"pHYs", *PNG_COLOUR_CHUNKS)
    }
    sound = {
        kind: chunk for kind, chunk in stored.items() if chunk[-4:] == zlib.crc32(chunk[4:-4]).to_bytes(4)
    }
    profile = None
    with contextlib.suppress(KeyError, zlib.error):
        inflater = zlib.decompressobj()
        inflated = inflater.decompress(sound[b"iCCP"][8:-4].partition(b"\0")[2][1:], PROFILE_BYTES)
        profile = inflated if inflater.eof else None
    dpi = None
    with contextlib.suppress(KeyError, struct.error):
        x, y, is_per_metre = struct.unpack(">II?", sound[b"pHYs"][8:-4])
        dpi = as_dpi(x, y, is_per_metre / INCHES_PER_METRE)
    return Appearance(profile, dpi, b"".join(sound.get(kind, b"") for kind in PNG_COLOUR_CHUNKS))


def _parse_png_chunk(chunks: PngImagePlugin.PngStream, kind: bytes, start: int, length: int) -> None:
    if kind in (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"acTL"):
        chunks.crc(kind, chunks.call(kind, start, length))
    elif kind in (b"tEXt", b"zTXt", b"iTXt"):
        try:
            text = chunks.call(kind, start, length)
        except (ValueError, SyntaxError):
            return
        if re.search(rb"exif|Orientation|XML:com.adobe.xmp", text):  # damage to other text does no harm
            chunks.crc(kind, text)


def _with_opencv(data: bytes) -> Pixels:
    pixels = cv2.imdecode(np.frombuffer(data, UINT8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("the pixels cannot be decoded")
    return pixels if pixels.ndim == 2 else pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
