"""Brings images to the size and the channels of the model."""

from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from taskzoo.io.cache import cached_array
from taskzoo.io.images import LUMA, read_tensor, to_tensor

#: Smaller files decode so quickly that caching them gains nothing.
CACHE_ABOVE_BYTES = 256 * 1024


def central_region(image: Tensor, size: tuple[int, int]) -> Tensor:
    """Return the largest central region that has the shape of `size`."""
    height, width = image.shape[1:]
    scale = min(height / size[0], width / size[1])
    rows, columns = (max(1, round(side * scale)) for side in size)
    top = (height - rows) // 2
    left = (width - columns) // 2
    return image[:, top : top + rows, left : left + columns]


def resize_and_crop(image: Tensor, size: tuple[int, int]) -> Tensor:
    """Scale that region to `size`."""
    if image.shape[1:] == size:
        return image
    region = central_region(image, size)[None]
    return functional.interpolate(region, size, mode="bicubic", antialias=True)[0].clamp(0, 1)


def array_at_size(pixels: NDArray[Any], channels: int, size: tuple[int, int]) -> Tensor:
    image = resize_and_crop(to_tensor(pixels), size)
    if len(image) > channels:
        return (torch.tensor(LUMA).view(3, 1, 1) * image).sum(0, keepdim=True)
    return image.expand(channels, -1, -1)


def read_at_size(file: Path, channels: int, size: tuple[int, int], keep: bool) -> Tensor:
    """Read an image in 0..1. With `keep`, a large file is decoded only once, and then read from the cache."""

    def decode() -> Tensor:
        return resize_and_crop(read_tensor(file, channels), size)

    if not keep or _bytes_in(file) < max(CACHE_ABOVE_BYTES, 4 * channels * size[0] * size[1]):
        return decode()
    tag = f"diffusion-{channels}x{size[0]}x{size[1]}"
    return torch.tensor(cached_array([file], tag, lambda: decode().contiguous().numpy()))


def _bytes_in(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:
        return 0  # reading the file will then report the error
