"""A round trip through JPEG with 4:2:0 chroma, as tensor operations.

It does libjpeg's integer arithmetic in floats that hold it exactly, so it gives libjpeg's pixels on any device.
The exception is a colour image less than 5 px wide, whose chroma libjpeg does not interpolate.
"""

import functools
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from taskzoo.datamodules.pairs.real_world.canvases import Canvases, picked, upload
from taskzoo.io.images import Pixels

BLOCK = 8
#: The left half of the 8-point DCT in 13 bits, as libjpeg's products add up to it. Odd rows are antisymmetric.
HALF_DCT = (
    (8192, 8192, 8192, 8192),
    (11363, 9633, 6437, 2260),
    (10703, 4433, -4433, -10703),
    (9633, -2259, -11362, -6436),
    (8192, -8192, -8192, 8192),
    (6437, -11362, 2261, 9633),
    (4433, -10704, 10704, -4433),
    (2260, -6436, 9633, -11363),
)
#: In 16 bits: what R, G and B add to Y, Cb and Cr, then the offset that centres and rounds each.
TO_YCBCR = (
    (19595, -11059, 32768),
    (38470, -21709, -27439),
    (7471, 32768, -5329),
    (32768 - (128 << 16), 32767, 32767),
)
#: Likewise, what Cb and Cr add to Y for R, G and B.
FROM_CHROMA = ((0, -22554, 116130), (91881, -46802, 0), (32768, 32768, 32768))


class _Constants(NamedTuple):
    to_ycbcr: Tensor
    from_chroma: Tensor
    #: Each 64 x 64: the DCT of a block's rows and columns, then the inverse of its columns and rows.
    transforms: Tensor
    half: Tensor


def compressed(images: Canvases, qualities: Sequence[int | None]) -> Canvases:
    """Compress each image at its own quality, if it has one."""
    device = images.pixels.device
    constants = _constants(device)
    tables = upload([_tables(quality or 100) for quality in qualities], np.float64, device)
    # libjpeg fills the last blocks by repeating the edge.
    places = torch.arange(images.side + -images.side % (2 * BLOCK), device=device).minimum(images.sizes - 1)
    levels = picked(eight_bit_levels(images.pixels), *places.unbind(1))
    if levels.shape[3] == 1:
        levels = _coded(levels - 128, tables[:, 0], constants)
    else:
        luma, chroma = _mixed(levels, constants.to_ycbcr).split([1, 2], 3)
        chroma = _subsampled_and_coded(chroma, images.sizes, tables[:, 1], constants)
        levels = _mixed(chroma, constants.from_chroma).add_(_coded(luma, tables[:, 0], constants))
    pixels = levels[:, : images.side, : images.side].add(128).clamp_(0, 255).div_(255)
    is_compressed = upload([quality is not None for quality in qualities], np.bool_, device)
    return images._replace(pixels=torch.where(is_compressed.view(-1, 1, 1, 1), pixels, images.pixels))


def eight_bit_levels(pixels: Tensor) -> Tensor:
    return pixels.clamp(0, 1).mul_(255).round_()


def _mixed(levels: Tensor, matrix: Tensor) -> Tensor:
    """Convert colours by a matrix whose last row is the offset. A matrix product might run in TF32."""
    total = matrix[-1]
    for channel, row in zip(levels.split(1, 3), matrix[:-1], strict=True):
        total = torch.addcmul(total, channel, row)
    return total.floor_()


def _subsampled_and_coded(chroma: Tensor, sizes: Tensor, table: Tensor, constants: _Constants) -> Tensor:
    """Both resamplings round ties in turn up and down, by column."""
    places = torch.arange(chroma.shape[2], device=chroma.device)
    is_odd = (places % 2)[:, None]
    halved = places[: len(places) // 2]
    rows, columns = halved.minimum((sizes - 1) // 2).unbind(1)
    small = functional.avg_pool2d(chroma.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
    small = small.add_((1 + is_odd[: len(halved)]) / 4).floor_()
    # Below the image libjpeg repeats the last halved row, but beside it the last whole column.
    small = _coded(picked(small, rows, halved[None]), table, constants)
    planes = picked(small, rows, columns).permute(0, 3, 1, 2)
    large = functional.interpolate(planes, scale_factor=2, mode="bilinear").permute(0, 2, 3, 1)
    return large.add_((8 - is_odd) / 16).floor_()


def _coded(levels: Tensor, table: Tensor, constants: _Constants) -> Tensor:
    """Quantise the DCT of each block of N x side x side x C levels in -128..127, by an N x 64 table."""

    def transformed(blocks: Tensor, matrices: Tensor) -> Tensor:
        for matrix in matrices:
            blocks = torch.addmm(constants.half, blocks.view(-1, BLOCK**2), matrix).floor_()
        return blocks.view(count, -1, BLOCK**2)

    count, side, _, channels = levels.shape
    result = levels.new_empty(count, side // BLOCK, BLOCK, side // BLOCK, BLOCK, channels)
    by_block = (0, 1, 3, 5, 2, 4)
    blocks = levels.reshape(result.shape).permute(by_block)
    cosines = transformed(
        blocks.to(torch.float64, memory_format=torch.contiguous_format), constants.transforms[:2]
    )
    # The DCT comes out 8 times too large. The small excess rounds ties away from zero.
    cosines = cosines.div_(8 * table[:, None] - 1e-9).round_().mul_(table[:, None])
    result.permute(by_block).copy_(transformed(cosines, constants.transforms[2:]).view(blocks.shape))
    return result.view(levels.shape).clamp_(-128, 127)


@functools.cache
def _tables(quality: int) -> Pixels:
    """Return libjpeg's steps for luma and for chroma."""
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "JPEG", quality=quality)
    with Image.open(file) as image:
        return np.array(list(image.quantization.values()))  # type: ignore[attr-defined]


@functools.cache
def _constants(device: torch.device) -> _Constants:
    half = np.array(HALF_DCT)
    dct = np.hstack([half, half[:, ::-1] * (-1) ** np.arange(BLOCK)[:, None]])
    rows, columns = np.kron(np.eye(BLOCK), dct), np.kron(dct, np.eye(BLOCK))
    return _Constants(
        upload(np.array(TO_YCBCR) / 2**16, np.float32, device),
        upload(np.array(FROM_CHROMA) / 2**16, np.float32, device),
        upload([rows.T / 2**11, columns.T / 2**15, columns / 2**11, rows / 2**18], np.float64, device),
        upload([0.5] * BLOCK**2, np.float64, device),
    )
