"""A plugin with which pydicom decodes, through imagecodecs, the kinds of JPEG that Pillow lacks."""

import math
import struct
from typing import Any

import imagecodecs

_ROOT = "1.2.840.10008.1.2.4"
_BASELINE = f"{_ROOT}.50"
#: 12-bit and lossless JPEG.
_JPEG = tuple(f"{_ROOT}.{end}" for end in (51, 57, 70))
_JPEG_LS = tuple(f"{_ROOT}.{end}" for end in (80, 81))
#: With deep colour, and the high-throughput forms.
_JPEG_2000 = tuple(f"{_ROOT}.{end}" for end in (90, 91, 201, 202, 203))
#: The transfer syntaxes whose decoders give each pixel's colours together.
INTERLEAVED = (_BASELINE, *_JPEG, *_JPEG_2000)


def is_available(syntax: str) -> bool:
    """Tell whether `decode_frame` takes this transfer syntax. pydicom asks by this name."""
    return syntax in (*_JPEG, *_JPEG_LS, *_JPEG_2000)


def decode_frame(frame: bytes, runner: Any) -> bytes:
    """Return a frame's stored values, for pydicom's `DecodeRunner`."""
    # A stream that claims more pixels than the header fails here, before they are allocated.
    room: Any = bytearray(math.ceil(runner.bits_allocated / 8) * runner.frame_length("pixels"))
    if runner.transfer_syntax in _JPEG:
        space = "RGB" if runner.samples_per_pixel == 3 else None  # equal spaces leave YBR to pydicom
        values = imagecodecs.jpeg_decode(frame, colorspace=space, outcolorspace=space, out=room)
    elif runner.transfer_syntax in _JPEG_LS:
        values = imagecodecs.jpegls_decode(frame, out=room)
    else:
        size = struct.unpack_from(">II", frame, frame.index(b"\xff\x4f\xff\x51") + 8)
        if size != (runner.columns, runner.rows):
            raise ValueError("the stream and the header differ in size")
        values = imagecodecs.jpeg2k_decode(frame)
    runner.set_option("planar_configuration", 0)
    return bytes(values.astype(runner.pixel_dtype).tobytes())
