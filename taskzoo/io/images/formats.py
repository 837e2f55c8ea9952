"""Recognises a file by its content, and has Pillow read it. Each format's reader adds only what Pillow lacks.

Pillow's classes are called directly, since `Image.open` applies a process-wide pixel limit in place of ours.
"""

import os
import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

import imagecodecs
import numpy as np
import simplejpeg
from PIL.AvifImagePlugin import SUPPORTED as READS_AVIF
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.WebPImagePlugin import WebPImageFile

from taskzoo.io.files import name_impostor
from taskzoo.io.images.appearance import Appearance
from taskzoo.io.images.header import BadImage, Header, lacks_marker, pillow_header, read_between
from taskzoo.io.images.pixels import UINT8, UINT16, Pixels, white
from taskzoo.io.images.png import PNG_START, open_png
from taskzoo.io.images.tiff import open_tiff
from taskzoo.io.kinds import START_BYTES, name_format

#: Runs whose `listing_rules` are 1 never listed these, and resume without them.
LATER_SUFFIXES = (".gif", ".avif", ".jp2", ".j2k")
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
    *LATER_SUFFIXES,
)
#: Some cameras leave a few bytes after the pixels. Many more mean that the decoder lost its way.
STRAY_JPEG_BYTES = 16
_CODESTREAM_START = b"\xff\x4f\xff\x51"
_JPEG_LS = rb"\xff\xd8\xff(\xf7|\xe8..SPIFF.{0,64}\xff\xf7)"
_JPEG_END = b"\xff\xd9"
# libjpeg's remarks on odd headers, which say nothing about the pixels.
_JPEG_QUIRK = re.compile(r"JFIF|Adobe|ICC|SOS param|subsampling|extraneous bytes before marker 0x(?!d[0-79])")


def read_header(file: IO[bytes]) -> Header:
    """Describe the image in `file` from its header and its last bytes."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(START_BYTES)
    file.seek(0)
    for signature, open_format in _READERS.items():
        if re.match(signature, start, re.DOTALL):
            return open_format(file, size)
    if name := name_format(start):
        raise BadImage(f"it is {name}, which cannot be read as an image. Convert it to PNG, JPEG or TIFF")
    raise BadImage(name_impostor(start) or "it is not a PNG, JPEG, TIFF or other image that can be read")


def _open_jpeg(file: IO[bytes], size: int) -> Header:
    image = JpegImageFile(file)
    is_cut_off = lacks_marker(file, _JPEG_END, file.tell(), size)
    header = pillow_header(image, "JPEG")

    def decode() -> Pixels:
        # Pillow makes up the pixels of a damaged file in silence, so the strict decoder always goes first.
        data = read_between(file, 0, size)
        try:
            pixels: Pixels = simplejpeg.decode_jpeg(data, image.mode.replace("L", "GRAY"), strict=True)
        except ValueError as error:
            if not _is_harmless(str(error), data):
                raise
            return header.decode()
        return header.decode() if image.mode == "CMYK" else pixels

    return replace(header, is_cut_off=is_cut_off, decode=decode)


def _refuse_jpeg_ls(_file: IO[bytes], _size: int) -> Header:
    raise BadImage("it is a JPEG-LS image, which cannot be read. Convert it to PNG or TIFF")


def _is_harmless(complaint: str, jpeg: bytes) -> bool:
    """Tell whether the strict decoder stopped only at an odd header, or at padding after the pixels."""
    if _JPEG_QUIRK.search(complaint):
        return True
    stray = re.search(r"([0-9]+) extraneous bytes", complaint)
    return stray is not None and (
        int(stray[1]) <= STRAY_JPEG_BYTES or bytes(int(stray[1])) + _JPEG_END in jpeg
    )


def _open_webp(file: IO[bytes], _size: int) -> Header:
    return pillow_header(WebPImageFile(file), "WebP")  # this already fails on a file that is cut off


def _open_gif(file: IO[bytes], size: int) -> Header:
    header = pillow_header(GifImageFile(file), "GIF")
    return replace(header, is_cut_off=lacks_marker(file, b"\0;", max(0, size - 64), size))


def _open_avif(file: IO[bytes], size: int) -> Header:
    if not READS_AVIF:
        raise BadImage("it is an AVIF image, which this Pillow cannot read. Upgrade Pillow, or convert it")
    header = pillow_header(AvifImageFile(file), "AVIF")
    return replace(header, is_cut_off=any(end > size for _, _, end in _boxes(file, 0, size)))


def _open_bmp(file: IO[bytes], size: int) -> Header:
    image = BmpImageFile(file)
    header = pillow_header(image, "BMP")
    codec, _, pixels_at, arguments = image.tile[0]
    assert isinstance(arguments, tuple)
    packing, row_bytes, _ = arguments
    end = pixels_at + row_bytes * image.height - 3  # the last row may lack its padding
    stored_as = "1 bit" if packing == "P;1" else header.stored_as
    return replace(header, stored_as=stored_as, is_cut_off=codec == "raw" and end > size)


def _open_ppm(file: IO[bytes], size: int) -> Header:
    image = PpmImageFile(file)
    header = pillow_header(image, "PPM")
    codec, _, pixels_at, arguments = image.tile[0]
    is_text = codec == "ppm_plain"
    largest = arguments[1] if isinstance(arguments, tuple) else 65535 if image.mode == "I" else 255
    dtype = UINT16 if largest > 255 else UINT8
    count = image.height * image.width * header.channels
    if image.mode == "1":
        least_bytes = count if is_text else (image.width + 7) // 8 * image.height
    else:
        least_bytes = count * (2 if is_text else dtype.itemsize)
    may_lack_digits = is_text and image.mode != "1" and not read_between(file, size - 1, size).isspace()

    def decode() -> Pixels:
        if dtype == UINT8:
            return header.decode()
        body = read_between(file, pixels_at, size)  # Pillow would reduce colour to 8 bits
        if is_text:
            values = np.array(re.sub(rb"#[^\r\n]*", b"", body).split()[:count], UINT16)
        else:
            values = np.frombuffer(body, ">u2", count)
        if values.max() > largest:
            raise ValueError(f"a value is above the stated maximum of {largest}")
        scaled = values if largest == 65535 else np.rint(values * (65535 / largest))
        return scaled.astype(UINT16).reshape(image.height, image.width, header.channels)

    return replace(
        header, dtype=dtype, is_cut_off=pixels_at + least_bytes > size or may_lack_digits, decode=decode
    )


def _open_jpeg2000(file: IO[bytes], size: int) -> Header:
    boxes = {"jp2c": (0, size)}
    if read_between(file, 0, 4) != _CODESTREAM_START:
        boxes = {kind: (start, end) for kind, start, end in _boxes(file, 0, size)}
        boxes |= {kind: (start, end) for kind, start, end in _boxes(file, *boxes.get("jp2h", (0, 0)))}
    start, end = boxes.get("jp2c", (size, size))
    bands, depth = struct.unpack_from(">HB", read_between(file, start, start + 43), 40)
    bits = depth + 1  # of the first band; the top bit marks signed values
    if bands > 4:
        raise BadImage(f"it has {bands} bands. Save the bands you want as a grey or RGB image")
    file.seek(0)
    image = Jpeg2KImageFile(file)
    header = pillow_header(image, "JPEG 2000")
    if bits > 16 or (bits != 8 and image.mode in ("P", "PA", "CMYK")):
        raise BadImage(
            "its pixels are signed or of an unusual depth, so black and white are not defined. "
            "Save it as unsigned 8 or 16 bits"
        )
    dtype = UINT16 if bits > 8 else UINT8

    def decode() -> Pixels:
        if bits == 8:
            return header.decode()
        # Pillow would reduce colour to 8 bits, and leave the white of other depths grey.
        values = imagecodecs.jpeg2k_decode(read_between(file, 0, size))
        return np.asarray(np.rint(values * np.float32(white(dtype) / (2**bits - 1))), dtype)

    def appearance() -> Appearance:
        colours = read_between(file, *boxes.get("colr", (0, 0)))
        has_profile = colours[:1] in (b"\2", b"\3")
        return header.appearance()._replace(profile=colours[3:] if has_profile else None)

    is_cut_off = _JPEG_END not in read_between(file, max(start, end - 16), min(end, size))
    return replace(header, dtype=dtype, is_cut_off=is_cut_off, decode=decode, appearance=appearance)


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


_READERS = {
    PNG_START: open_png,
    _JPEG_LS: _refuse_jpeg_ls,
    rb"\xff\xd8\xff": _open_jpeg,
    rb"II[*+]\0|MM\0[*+]": open_tiff,
    rb"RIFF....WEBP": _open_webp,
    rb"BM.{13}\0\0\0": _open_bmp,
    rb"P[1-6]\s*[#0-9]": _open_ppm,
    rb"GIF8[79]a": _open_gif,
    rb"....ftyp(avi[fs]|mif1.{4,20}avif)": _open_avif,
    rb"....jP  |" + _CODESTREAM_START: _open_jpeg2000,
}
