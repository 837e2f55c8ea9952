"""Recognises a file by its content, and has a library read it. TIFF and the later formats have modules of their own.

Pillow's classes are called directly, since `Image.open` applies a process-wide pixel limit in place of ours.
"""

import contextlib
import os
import re
import struct
import zlib
from typing import IO

import cv2
import imagecodecs
import numpy as np
import simplejpeg
from PIL import BmpImagePlugin, JpegImagePlugin, PngImagePlugin, PpmImagePlugin, WebPImagePlugin

from taskzoo.io.files import name_impostor
from taskzoo.io.images.appearance import (
    INCHES_PER_METRE,
    PNG_COLOUR_CHUNKS,
    Appearance,
    appearance_in,
    as_dpi,
)
from taskzoo.io.images.header import BadImage, Header, palette_channels, read_between, with_pillow
from taskzoo.io.images.later_formats import (
    CODESTREAM_START,
    LATER_SUFFIXES,
    open_avif,
    open_gif,
    open_jpeg2000,
)
from taskzoo.io.images.orientation import orientation_in
from taskzoo.io.images.pixels import UINT8, UINT16, Pixels
from taskzoo.io.images.tiff import open_tiff
from taskzoo.io.kinds import START_BYTES, name_format

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
    *LATER_SUFFIXES,
)
#: Some cameras leave a few bytes after the pixels. Many more mean that the decoder lost its way.
STRAY_JPEG_BYTES = 16
#: The largest ICC profile that is kept. A printer's has a few megabytes.
PROFILE_BYTES = 2**24
_PNG_START = b"\x89PNG\r\n\x1a\n"
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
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


def _lacks(file: IO[bytes], marker: bytes, start: int, size: int) -> bool:
    """Tell whether an end marker is missing after `start`. It need not be last: phones append videos."""
    return marker not in read_between(file, max(start, size - 64), size) and marker not in read_between(
        file, start, size
    )


def _open_png(file: IO[bytes], size: int) -> Header:
    # Pillow's image class refuses a whole file for one oversized profile or comment, so its chunk reader is used.
    chunks = PngImagePlugin.PngStream(file)
    essential = _PNG_START
    places = {}
    file.seek(len(_PNG_START))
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
        data = essential + read_between(
            file, pixels_at, size
        )  # libpng would warn about profiles at every read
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
        is_cut_off=_lacks(file, _PNG_END, pixels_at, size),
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


def _open_jpeg(file: IO[bytes], size: int) -> Header:
    image = JpegImagePlugin.JpegImageFile(file)
    pixels_at = file.tell()
    mode = "L" if image.mode == "L" else "RGB"

    def decode() -> Pixels:
        # Pillow makes up the pixels of a damaged file in silence, so the strict decoder always goes first.
        data = read_between(file, 0, size)
        try:
            pixels: Pixels = simplejpeg.decode_jpeg(data, "GRAY" if mode == "L" else image.mode, strict=True)
            if image.mode != "CMYK":
                return pixels
        except ValueError as error:
            if not _is_harmless(str(error), data):
                raise
        return with_pillow(image, mode)

    return Header(
        format="JPEG",
        height=image.height,
        width=image.width,
        channels=len(mode),
        orientation=orientation_in(image.info),
        stored_as="CMYK" if image.mode == "CMYK" else None,
        is_cut_off=_lacks(file, _JPEG_END, pixels_at, size),
        decode=decode,
        appearance=lambda: appearance_in(image.info),
    )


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


def _open_webp(file: IO[bytes], size: int) -> Header:
    image = WebPImagePlugin.WebPImageFile(file)  # this already fails on a file that is cut off
    return Header(
        format="WebP",
        height=image.height,
        width=image.width,
        channels=3,
        has_alpha=image.mode == "RGBA",
        orientation=orientation_in(image.info),
        is_animated=image.is_animated,
        decode=lambda: np.array(image),
        appearance=lambda: appearance_in(image.info),
    )


def _open_bmp(file: IO[bytes], size: int) -> Header:
    image = BmpImagePlugin.BmpImageFile(file)
    codec, _, pixels_at, arguments = image.tile[0]
    assert isinstance(arguments, tuple)
    packing, row_bytes, _ = arguments
    channels = 1 if image.mode in ("1", "L") else 3
    stored_as = None
    if image.palette:
        entry, palette = image.palette.getdata()  # `entry` is BGR or BGRX
        channels = palette_channels(np.frombuffer(palette, UINT8).reshape(-1, len(entry))[:, :3])
        stored_as = "palette" if channels == 3 else None
    has_alpha = image.mode == "RGBA"
    return Header(
        format="BMP",
        height=image.height,
        width=image.width,
        channels=channels,
        has_alpha=has_alpha,
        stored_as="1 bit" if packing in ("1", "P;1") else stored_as,
        is_cut_off=codec == "raw"
        and pixels_at + row_bytes * image.height - 3 > size,  # the last row may lack its padding
        decode=lambda: with_pillow(image, "RGBA" if has_alpha else "RGB" if channels == 3 else "L"),
        appearance=lambda: appearance_in(image.info),
    )


def _open_ppm(file: IO[bytes], size: int) -> Header:
    image = PpmImagePlugin.PpmImageFile(file)
    codec, _, pixels_at, arguments = image.tile[0]
    is_text = codec == "ppm_plain"
    largest = arguments[1] if isinstance(arguments, tuple) else 65535 if image.mode == "I" else 255
    dtype = UINT16 if largest > 255 else UINT8
    mode = "RGB" if image.mode == "RGB" else "L"
    count = image.height * image.width * len(mode)
    if image.mode == "1":
        least_bytes = count if is_text else (image.width + 7) // 8 * image.height
    else:
        least_bytes = count * (2 if is_text else dtype.itemsize)
    may_lack_digits = is_text and image.mode != "1" and not read_between(file, size - 1, size).isspace()

    def decode() -> Pixels:
        if dtype == UINT8:
            return with_pillow(image, mode)
        body = read_between(file, pixels_at, size)  # Pillow would reduce colour to 8 bits
        if is_text:
            values = np.array(re.sub(rb"#[^\r\n]*", b"", body).split()[:count], UINT16)
        else:
            values = np.frombuffer(body, ">u2", count)
        if values.max() > largest:
            raise ValueError(f"a value is above the stated maximum of {largest}")
        scaled = values if largest == 65535 else np.rint(values * (65535 / largest))
        return scaled.astype(UINT16).reshape(image.height, image.width, len(mode))

    return Header(
        format="PPM",
        height=image.height,
        width=image.width,
        channels=len(mode),
        dtype=dtype,
        stored_as="1 bit" if image.mode == "1" else None,
        is_cut_off=pixels_at + least_bytes > size or may_lack_digits,
        decode=decode,
    )


_READERS = {
    _PNG_START: _open_png,
    _JPEG_LS: _refuse_jpeg_ls,
    rb"\xff\xd8\xff": _open_jpeg,
    rb"II[*+]\0|MM\0[*+]": open_tiff,
    rb"RIFF....WEBP": _open_webp,
    rb"BM.{13}\0\0\0": _open_bmp,
    rb"P[1-6]\s*[#0-9]": _open_ppm,
    rb"GIF8[79]a": open_gif,
    rb"....ftyp(avi[fs]|mif1.{4,20}avif)": open_avif,
    rb"....jP  |" + CODESTREAM_START: open_jpeg2000,
}
