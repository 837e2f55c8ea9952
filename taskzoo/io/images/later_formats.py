"""Reads GIF, AVIF and JPEG 2000."""

import struct
from collections.abc import Iterator
from typing import IO

import imagecodecs
import numpy as np
from PIL import AvifImagePlugin, GifImagePlugin, Jpeg2KImagePlugin

from taskzoo.io.images.appearance import Appearance, appearance_in
from taskzoo.io.images.header import BadImage, Header, palette_channels, read_between, with_pillow
from taskzoo.io.images.orientation import orientation_in
from taskzoo.io.images.pixels import UINT8, UINT16, Pixels, white

#: Runs whose `listing_rules` are 1 never listed these, and resume without them.
LATER_SUFFIXES = (".gif", ".avif", ".jp2", ".j2k")
CODESTREAM_START = b"\xff\x4f\xff\x51"
_CODESTREAM_END = b"\xff\xd9"


def open_gif(file: IO[bytes], size: int) -> Header:
    """Describe a GIF."""
    image = GifImagePlugin.GifImageFile(file)
    is_animated = image.is_animated
    colours = np.frombuffer(image.palette.getdata()[1], UINT8).reshape(-1, 3) if image.palette else None
    channels = 1 if colours is None else palette_channels(colours)
    has_alpha = "transparency" in image.info
    return Header(
        format="GIF",
        height=image.height,
        width=image.width,
        channels=channels,
        has_alpha=has_alpha,
        stored_as="palette" if channels == 3 else None,
        is_animated=is_animated,
        is_cut_off=b"\0;" not in read_between(file, max(0, size - 64), size),
        decode=lambda: with_pillow(image, "RGBA" if has_alpha else "RGB"),
    )


def open_avif(file: IO[bytes], size: int) -> Header:
    """Describe an AVIF, which Pillow reads in 8 bits."""
    if not AvifImagePlugin.SUPPORTED:
        raise BadImage("it is an AVIF image, which this Pillow cannot read. Upgrade Pillow, or convert it")
    image = AvifImagePlugin.AvifImageFile(file)
    return Header(
        format="AVIF",
        height=image.height,
        width=image.width,
        channels=len(image.mode.removesuffix("A")),
        has_alpha=image.mode.endswith("A"),
        orientation=orientation_in(image.info),
        is_animated=image.is_animated,
        is_cut_off=any(end > size for _, _, end in _boxes(file, 0, size)),
        decode=lambda: np.array(image),
        appearance=lambda: appearance_in(image.info),
    )


def open_jpeg2000(file: IO[bytes], size: int) -> Header:
    """Describe a JPEG 2000 file, or its bare codestream."""
    boxes = {"jp2c": (0, size)}
    if read_between(file, 0, 4) != CODESTREAM_START:
        boxes = {kind: (start, end) for kind, start, end in _boxes(file, 0, size)}
        boxes |= {kind: (start, end) for kind, start, end in _boxes(file, *boxes.get("jp2h", (0, 0)))}
    start, end = boxes.get("jp2c", (size, size))
    bands, depth = struct.unpack_from(">HB", read_between(file, start, start + 43), 40)
    bits = depth + 1  # of the first band; the top bit marks signed values
    if bands > 4:
        raise BadImage(f"it has {bands} bands. Save the bands you want as a grey or RGB image")
    file.seek(0)
    image = Jpeg2KImagePlugin.Jpeg2KImageFile(file)
    stored_as = {"P": "palette", "PA": "palette", "CMYK": "CMYK"}.get(image.mode)
    if bits > 16 or (bits != 8 and stored_as):
        raise BadImage(
            "its pixels are signed or of an unusual depth, so black and white are not defined. "
            "Save it as unsigned 8 or 16 bits"
        )
    dtype = UINT16 if bits > 8 else UINT8
    has_alpha = image.mode.endswith("A")
    colour = "L" if image.mode in ("L", "LA", "I;16") else "RGB"

    def decode() -> Pixels:
        if bits == 8:
            file.seek(0)
            return with_pillow(image, colour + "A" * has_alpha)
        # Pillow would reduce colour to 8 bits, and leave the white of other depths grey.
        values = imagecodecs.jpeg2k_decode(read_between(file, 0, size))
        return np.asarray(np.rint(values * np.float32(white(dtype) / (2**bits - 1))), dtype)

    def appearance() -> Appearance:
        colours = read_between(file, *boxes.get("colr", (0, 0)))
        has_profile = colours[:1] in (b"\2", b"\3")
        return appearance_in(image.info)._replace(profile=colours[3:] if has_profile else None)

    return Header(
        format="JPEG 2000",
        height=image.height,
        width=image.width,
        channels=len(colour),
        dtype=dtype,
        has_alpha=has_alpha,
        stored_as=stored_as,
        is_cut_off=_CODESTREAM_END not in read_between(file, max(start, end - 16), min(end, size)),
        decode=decode,
        appearance=appearance,
    )


def _boxes(file: IO[bytes], start: int, stop: int) -> Iterator[tuple[str, int, int]]:
    """Yield the kind of each box of an ISO container, and where its contents start and end."""
    while start + 8 <= stop:
        head = read_between(file, start, start + 16)
        length, kind = struct.unpack_from(">I4s", head)
        contents = start + 8
        if length == 1:
            (length,) = struct.unpack_from(">Q", head, 8)
            contents += 8
        start = max(contents, start + length) if length else stop
        yield kind.decode("latin-1"), contents, start
