"""Brings images to the size and the channels of the model."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.io.cache import cached_array
from taskzoo.io.images import LUMA, Normalise, Pixels, read_clipped, to_tensor, with_channels
from taskzoo.io.images.kept import CACHE_ABOVE_BYTES, bytes_in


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


def array_at_size(pixels: Pixels, channels: int, size: tuple[int, int]) -> Pixels:
    """Return C x H x W: in the pixels' own depth if they need no change, and otherwise in 0..1."""
    if pixels.shape == (*size, channels):
        return pixels.transpose(2, 0, 1)
    image = resize_and_crop(to_tensor(pixels), size)
    if len(image) > channels:
        image = (torch.tensor(LUMA).view(3, 1, 1) * image).sum(0, keepdim=True)
    return image.expand(channels, -1, -1).numpy()


def read_at_size(
    file: Path, channels: int, size: tuple[int, int], normalise: Normalise, keep: bool
) -> Pixels:
    """Do `array_at_size` for a file. With `keep`, a large one is decoded only once, and then read from the cache."""

    def decode() -> Pixels:
        return array_at_size(with_channels(read_clipped(file, normalise).pixels, channels), channels, size)

    if not keep or bytes_in(file) < max(CACHE_ABOVE_BYTES, 4 * channels * size[0] * size[1]):
        return decode()
    return cached_array([file], f"diffusion-{channels}x{size[0]}x{size[1]}-{normalise}", decode)


def in_range(planes: Pixels) -> Tensor:
    """Return what `array_at_size` gave as floats in -1..1."""
    return to_tensor(planes.transpose(1, 2, 0)) * 2 - 1
