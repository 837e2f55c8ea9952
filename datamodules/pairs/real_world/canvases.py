"""Filters a batch of images of unequal sizes, each in the top left corner of an equal square.

Libraries choose the kernel of a convolution or a matrix product by the batch's size, and each kernel rounds in
its own way, which a JPEG after it would turn into other blocks. So sums here are either taken tap by tap, or in
float64. That also keeps them from TF32 and from cuDNN's autotuning.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from scipy.fft import next_fast_len
from torch import Tensor
from torch.nn import functional

from taskzoo.io.images import Pixels


class Canvases(NamedTuple):
    pixels: Tensor  # N x side x side x C, float32. What lies beyond an image is finite, and means nothing
    sizes: Tensor  # N x 2 x 1: each image's height and width

    @property
    def side(self) -> int:
        return self.pixels.shape[1]


def upload(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    """Return the values on the device, without waiting for it."""
    tensor = torch.from_numpy(np.array(values, dtype))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def picked(pixels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return each image's own N x H `rows` and N x W `columns`."""
    images = torch.arange(len(pixels), device=pixels.device)
    return pixels[images[:, None, None], rows[:, :, None], columns[:, None, :]]


def filtered(images: Canvases, kernels: Sequence[Pixels | None], longest: int) -> Canvases:
    """Convolve each image with its own kernel of at most `longest` taps a side, if any, reflecting at its edges."""
    device, reach = images.pixels.device, longest // 2
    stack = np.zeros((len(kernels), 2 * reach + 1, 2 * reach + 1))
    for padded, kernel in zip(stack, kernels, strict=True):
        half = 0 if kernel is None else len(kernel) // 2
        padded[reach - half : reach + half + 1, reach - half : reach + half + 1] = (
            1 if kernel is None else kernel
        )
    length = next_fast_len(images.side + 2 * reach, real=True)
    places = _reflected(torch.arange(-reach, length - reach, device=device), images.sizes)
    planes = picked(images.pixels, *places.unbind(1)).permute(0, 3, 1, 2)
    spectra = torch.fft.rfft2(planes.to(torch.float64, memory_format=torch.contiguous_format))
    spectra *= torch.fft.rfft2(upload(stack, np.float64, device)[:, None], (length, length))
    whole = slice(2 * reach, 2 * reach + images.side)
    planes = torch.fft.irfft2(spectra, (length, length))[..., whole, whole]
    return images._replace(pixels=planes.permute(0, 2, 3, 1).float())


def smoothed(images: Canvases, weights: Tensor) -> Tensor:
    """Return the pixels under one separable filter, reflecting at each image's edges."""
    taps = len(weights)
    places = torch.arange(-(taps // 2), images.side + taps // 2, device=weights.device)
    sources = _reflected(places, images.sizes).unfold(2, taps, 1)
    return resampled(images.pixels, sources, weights.expand(sources.shape))


def _reflected(places: Tensor, sizes: Tensor) -> Tensor:
    """Fold places into each size by reflecting about the edge: -1 is 1."""
    period = (2 * sizes - 2).clamp(min=1)
    folded = places % period
    return torch.minimum(folded, period - folded)


def resampled(pixels: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    """Make each new row, and then each column, a weighted sum of old ones. Both are N x 2 x new side x taps."""
    count, side, _, channels = pixels.shape
    sources = sources + torch.arange(0, count * side, side, device=pixels.device).view(-1, 1, 1, 1)
    for axis in (0, 1):
        # This sums rows of a table in one launch, with no copy of the image for each tap.
        rows = functional.embedding_bag(
            sources[:, axis].flatten(0, 1),
            pixels.reshape(count * side, -1),
            mode="sum",
            per_sample_weights=weights[:, axis].flatten(0, 1).contiguous(),
        )
        pixels = rows.view(count, sources.shape[2], -1, channels).transpose(1, 2)
    return pixels
