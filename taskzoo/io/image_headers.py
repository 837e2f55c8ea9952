"""Reads an image's layout from its first and last bytes, quickly enough for every file at start-up."""

import re
import struct
import zlib

from taskzoo.io.files import name_impostor
from taskzoo.io.image_layout import UINT8, UINT16, BadImage, CutOff, Layout, Source, is_grey_palette
from taskzoo.io.tiff_header import exif_orientation, read_tiff

_ANIMATION = "it is an animation, not one image. Save each frame as its own file"
_OTHER_FORMATS = {
    rb"GIF8": "a GIF",
    rb"....ftypavi": "an AVIF image",
    rb"....ftyp(hei|mif|hev)": "a HEIC image",
    rb"....ftyp": "a video",
    rb"....jP  |\xff\x4f\xff\x51": "a JPEG 2000 image",
    rb"....JXL |\xff\x0a": "a JPEG XL image",
    rb"%PDF": "a PDF",
    rb"8BPS": "a Photoshop file",
    rb".{128}DICM": "a DICOM file",
}
_PNG_DEPTHS = {0: (1, 2, 4, 8, 16), 2: (8, 16), 3: (1, 2, 4, 8), 4: (8, 16), 6: (8, 16)}
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PNM_FIELD = re.compile(rb"(?:\s|#[^\r\n]*+)++([0-9]{1,10})(?=[\s#])")


def read_layout(source: Source) -> Layout:
    """Recognise the format by content, and raise BadImage for a file that is cut off or ambiguous."""
    for signatures, name, read in _FORMATS:
        if source.head.startswith(signatures):
            try:
                return read(source)
            except (LookupError, struct.error):
                raise BadImage(f"its {name} header is damaged") from None
    for pattern, name in _OTHER_FORMATS.items():
        if re.match(pattern, source.head, re.DOTALL):
            raise BadImage(f"whatever its name says, it is {name}. Convert it to PNG, JPEG or TIFF")
    raise BadImage(name_impostor(source.head) or "it is not a PNG, JPEG, BMP, TIFF, WebP or PPM image")


def _read_png(source: Source) -> Layout:
    width, height, bits, colour = struct.unpack(">IIBB", source.at(16, 10))
    if source.at(12, 4) != b"IHDR" or bits not in _PNG_DEPTHS[colour]:
        raise BadImage("its PNG header is damaged")
    layout = Layout(
        "PNG", height, width, 3 if colour & 2 else 1, UINT16 if bits == 16 else UINT8, colour >= 4
    )
    layout.stored_as = "palette" if colour == 3 else "1 bit" if bits == 1 else None
    offset = 33
    while (chunk := source.at(offset, 8))[4:] != b"IDAT":
        kind, length = chunk[4:], int.from_bytes(chunk[:4])
        if not kind.isalpha():
            raise BadImage("its PNG header is damaged")
        if kind in (b"PLTE", b"tRNS", b"eXIf", b"acTL"):
            data = source.at(offset + 8, length)
            if zlib.crc32(kind + data) != int.from_bytes(source.at(offset + 8 + length, 4)):
                raise BadImage("its PNG header is damaged")
            _apply_png_chunk(layout, kind, data, bits, colour)
        offset += length + 12
    if not source.holds(b"\0\0\0\0IEND\xaeB`\x82", offset):
        raise CutOff
    tail = source.tail(4096, offset)
    if (found := tail.rfind(b"eXIf")) >= 0:  # some tools put it after the pixels
        layout.orientation = (
            exif_orientation(tail[found + 4 :]) if layout.orientation == 1 else layout.orientation
        )
    return layout


def _apply_png_chunk(layout: Layout, kind: bytes, data: bytes, bits: int, colour: int) -> None:
    if kind == b"PLTE" and colour == 3 and is_grey_palette(data, 3):
        layout.channels = 1
    elif kind == b"tRNS":
        layout.has_alpha = True
        if colour == 0:
            layout.transparent_grey = int.from_bytes(data) * (1 if bits == 16 else 255 // (2**bits - 1))
    elif kind == b"eXIf":
        layout.orientation = exif_orientation(data)
    elif kind == b"acTL" and int.from_bytes(data[:4]) > 1:
        raise BadImage(_ANIMATION)


def _read_jpeg(source: Source) -> Layout:
    layout, orientation, offset, strays = None, None, 2, 0
    while True:
        prefix, marker, length = struct.unpack(">BBH", source.at(offset, 4))
        if prefix != 0xFF or marker in (0, 0xFF):  # padding between segments, which decoders pass over
            offset, strays = offset + 1, strays + 1
            if strays > 2**16:
                raise BadImage("its JPEG header is damaged")
            continue
        if marker == 0xDA:
            break
        if marker in _JPEG_FRAMES:
            bits, height, width, components = struct.unpack(">BHHB", source.at(offset + 4, 6))
            if bits != 8 or components not in (1, 3, 4):
                raise BadImage(f"it is a JPEG of {components} x {bits} bits. Convert it to PNG or TIFF")
            layout = Layout("JPEG", height, width, min(components, 3))
            layout.stored_as = "CMYK" if components == 4 else None
        elif marker == 0xE1 and orientation is None and length > 8 and source.at(offset + 4, 5) == b"Exif\0":
            orientation = exif_orientation(source.at(offset + 10, length - 8))
        offset += 2 + length
    if layout is None:
        raise BadImage("its JPEG header is damaged")
    # The end marker need not be last: phones append videos and depth maps.
    if not source.holds(b"\xff\xd9", offset):
        raise CutOff
    layout.orientation = orientation or 1
    return layout


def _read_bmp(source: Source) -> Layout:
    pixels_at, header = struct.unpack("<II", source.at(10, 8))
    if header == 12:
        width, height, _, bits = struct.unpack("<HHHH", source.at(18, 8))
        compression = packed_size = colours = 0
    elif header in (40, 52, 56, 64, 108, 124):
        width, height, _, bits, compression, packed_size, colours = struct.unpack(
            "<iiHHII8xI", source.at(18, 32)
        )
    else:
        raise BadImage("its BMP header is damaged")
    layout = Layout("BMP", abs(height), width, 3)
    size = packed_size if compression in (1, 2) else (width * bits + 31) // 32 * 4 * layout.height
    layout.is_cut_off = pixels_at + size > source.size
    if bits <= 8:
        stride = 3 if header == 12 else 4
        if is_grey_palette(source.at(14 + header, min(colours or 256, 1 << bits) * stride), stride):
            layout.channels = 1
        layout.stored_as = "1 bit" if bits == 1 else "palette" if layout.channels == 3 else None
    layout.has_alpha = bits == 32 and compression == 3 and header >= 56 and any(source.at(66, 4))
    return layout


def _read_webp(source: Source) -> Layout:
    if source.at(8, 4) != b"WEBP":
        raise BadImage("it is a video or sound file, not an image")
    end = 8 + int.from_bytes(source.at(4, 4), "little")
    if end > source.size:
        raise CutOff
    layout, orientation, has_alpha, offset = None, 1, False, 12
    while offset + 8 <= end:
        kind, length = struct.unpack("<4sI", source.at(offset, 8))
        if kind == b"VP8 ":
            width, height = struct.unpack("<HH", source.at(offset + 14, 4))
            layout = Layout("WebP", height & 0x3FFF, width & 0x3FFF, 3)
        elif kind == b"VP8L":
            (bits,) = struct.unpack("<I", source.at(offset + 9, 4))
            layout = Layout("WebP", (bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1, 3)
            has_alpha = bool(bits >> 28 & 1)
        elif kind == b"ALPH":
            has_alpha = True
        elif kind == b"EXIF":
            orientation = exif_orientation(source.at(offset + 8, length))
        elif kind == b"ANMF":
            raise BadImage(_ANIMATION)
        elif not kind.isascii() or 0 in kind:
            break
        offset += 8 + length + length % 2
    if layout is None:
        raise BadImage("its WebP header is damaged")
    layout.has_alpha, layout.orientation = has_alpha, orientation
    return layout


def _read_pnm(source: Source) -> Layout:
    kind, head = (
        source.head[1] - ord("0"),
        source.tail(2**16) if source.size <= 2**16 else source.at(0, 2**16),
    )
    fields, offset = [], 2
    for _ in range(2 if kind in (1, 4) else 3):
        if not (field := _PNM_FIELD.match(head, offset)):
            raise BadImage("its PPM header is cut off or damaged")
        fields.append(int(field[1]))
        offset = field.end()
    width, height, white = (*fields, 1)[:3]
    if not 0 < white < 2**16:
        raise BadImage("its PPM header is damaged")
    layout = Layout("PPM", height, width, 3 if kind in (3, 6) else 1, UINT16 if white > 255 else UINT8)
    layout.white, layout.stored_as = white, "1 bit" if kind in (1, 4) else None
    values = height * width * layout.channels
    least = {1: values, 2: 2 * values - 1, 3: 2 * values - 1, 4: (width + 7) // 8 * height}
    layout.is_cut_off = offset + 1 + least.get(kind, values * layout.dtype.itemsize) > source.size
    if kind in (2, 3) and not source.tail(1).isspace():  # the last number may have lost digits
        layout.is_cut_off = True
    return layout


_FORMATS = (
    ((b"\x89PNG\r\n\x1a\n",), "PNG", _read_png),
    ((b"\xff\xd8\xff",), "JPEG", _read_jpeg),
    ((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "TIFF", read_tiff),
    ((b"RIFF",), "WebP", _read_webp),
    ((b"BM",), "BMP", _read_bmp),
    ((b"P1", b"P2", b"P3", b"P4", b"P5", b"P6"), "PPM", _read_pnm),
)
