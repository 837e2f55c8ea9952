"""MATLAB's `imresize`, which defines the inputs and the baseline of super-resolution papers."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def mirrored(indices: Tensor, length: int) -> Tensor:
    """Fold indices into range(length) by mirroring with the edge repeated: -1 is 0."""
    folded = indices % (2 * length)
    return torch.minimum(folded, 2 * length - 1 - folded)


def _cubic(offset: Tensor) -> Tensor:
    size = offset.abs()
    near = 1.5 * size**3 - 2.5 * size**2 + 1
    far = -0.5 * size**3 + 2.5 * size**2 - 4 * size + 2
    return torch.where(size <= 1, near, torch.where(size <= 2, far, 0))


def _resize_axis(image: Tensor, axis: int, factor: float) -> Tensor:
    length = image.shape[axis]
    squeeze = min(factor, 1.0)
    centres = (torch.arange(math.ceil(length * factor - 1e-9), dtype=torch.float64) + 0.5) / factor - 0.5
    reach = 2 / squeeze
    sources = (centres - reach).floor()[:, None] + torch.arange(math.ceil(2 * reach) + 2)
    weights = squeeze * _cubic((centres[:, None] - sources) * squeeze)
    weights = (weights / weights.sum(1, keepdim=True)).to(image)
    indices = mirrored(sources.long(), length).to(image.device)
    shape = [-1 if index == axis % image.ndim else 1 for index in range(image.ndim)]
    taps = [tap for tap in range(weights.shape[1]) if weights[:, tap].any()]
    total = image.index_select(axis, indices[:, taps[0]]) * weights[:, taps[0]].view(shape)
    for tap in taps[1:]:
        total += image.index_select(axis, indices[:, tap]).mul_(weights[:, tap].view(shape))
    return total


def resize(image: Tensor, factor: float) -> Tensor:
    """Resize the last two axes of a float image, without clamping."""
    return _resize_axis(_resize_axis(image, -2, factor), -1, factor)


def reduce_pixels(pixels: NDArray[np.generic], scale: int) -> NDArray[np.generic]:
    """Shrink H x W x C pixels as MATLAB does in their own depth: integers are rounded after each axis."""
    peak = np.iinfo(pixels.dtype.name).max if pixels.dtype.kind == "u" else None
    # Normalised counts reach beyond 0..1, and must keep their peaks.
    bounds = (0, peak) if peak else (min(0, float(pixels.min())), max(1, float(pixels.max())))
    planes = []
    for channel in range(pixels.shape[2]):
        plane = torch.from_numpy(pixels[:, :, channel].astype(np.float64))
        for _ in range(2):
            # Gathering whole rows is far quicker than gathering columns.
            plane = _resize_axis(plane, 0, 1 / scale).T.contiguous()
            plane = plane.clamp_(*bounds) if peak is None else plane.clamp_(*bounds).add_(0.5).floor_()
        planes.append(plane.numpy().astype(pixels.dtype))
    return np.stack(planes, -1)
