"""Encodes pixels in the format of a file's suffix."""

import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from taskzoo.io.image_decoders import Pixels

_BLOCK_BYTES = 2**22
_PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
_DIFFERENCE_FROM_ROW_ABOVE = 2


def encode(path: Path, planes: Sequence[Pixels]) -> None:
    """Write the H x W x C colours in `planes`, which H x W x 1 alpha may follow."""
    suffix = path.suffix.lower()
    if suffix == ".png":
        _write_png(path, planes)
        return
    pixels = planes[0] if len(planes) == 1 else np.concatenate(planes, 2)
    channels = pixels.shape[2]
    pixels = pixels[..., 0] if channels == 1 else pixels
    if suffix in (".tif", ".tiff"):
        import tifffile

        tifffile.imwrite(
            path,
            pixels,
            photometric="rgb" if channels > 2 else "minisblack",
            planarconfig="contig" if channels > 1 else None,
            extrasamples=["unassalpha"] if len(planes) > 1 else None,
            metadata=None,
        )
    elif pixels.dtype == np.uint16:  # PPM, which Pillow writes in colour with 8 bits only
        header = f"P{5 if channels == 1 else 6} {pixels.shape[1]} {pixels.shape[0]} 65535\n"
        path.write_bytes(header.encode() + pixels.astype(">u2").tobytes())
    else:
        options = {"lossless": True, "exact": True} if suffix == ".webp" else {"quality": 95}
        Image.fromarray(pixels).save(path, None, **options)


def _write_png(path: Path, planes: Sequence[Pixels]) -> None:
    """OpenCV and Pillow each copy the whole image first, and neither writes 16-bit grey with alpha."""
    height, width, _ = planes[0].shape
    channels, dtype = sum(plane.shape[2] for plane in planes), planes[0].dtype.newbyteorder(">")
    above = np.zeros(width * channels * dtype.itemsize, np.uint8)
    step, compressor = max(1, _BLOCK_BYTES // len(above)), zlib.compressobj(strategy=zlib.Z_RLE)
    with path.open("wb") as file:

        def write_chunk(kind: bytes, data: bytes) -> None:
            file.write(
                struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
            )

        file.write(b"\x89PNG\r\n\x1a\n")
        write_chunk(
            b"IHDR", struct.pack(">IIBB3x", width, height, 8 * dtype.itemsize, _PNG_COLOUR_TYPES[channels])
        )
        for top in range(0, height, step):
            block = np.concatenate([plane[top : top + step] for plane in planes], 2).astype(dtype, order="C")
            rows = block.reshape(len(block), -1).view(np.uint8)
            lines = np.full((len(rows), 1 + len(above)), _DIFFERENCE_FROM_ROW_ABOVE, np.uint8)
            lines[:, 1:], above = np.diff(rows, axis=0, prepend=above[None]), rows[-1]
            data = compressor.compress(lines.data)
            write_chunk(b"IDAT", data + compressor.flush() if top + step >= height else data)
        write_chunk(b"IEND", b"")
