"""Resizes each image on a batch of canvases to its own size and by its own method, as `single` does."""

import functools
import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from taskzoo.datamodules.pairs.real_world.canvases import Canvases, resampled, upload
from taskzoo.datamodules.pairs.real_world.drawing import Resize

#: How far the filter of each of Pillow's methods reaches, in the larger of an old and a new pixel.
LOBES = {"antialiased bilinear": 1, "antialiased bicubic": 2, "lanczos": 3}
METHODS = ("area", "bilinear", "bicubic", "nearest-exact", *LOBES)
CUBIC_TAPS = 4


def resized(
    images: Canvases, resizes: Sequence[Resize], side: int, shrinking: float, possible: Collection[str]
) -> Canvases:
    """Resize onto a canvas of `side`.

    The work depends not on `resizes` but on their limits: the most that one shrinks, and the `possible` methods.
    """
    device = images.pixels.device
    sizes = upload([each.size for each in resizes], np.int64, device)[..., None]
    methods = upload([METHODS.index(each.method) for each in resizes], np.int64, device).view(-1, 1, 1, 1)

    @functools.cache
    def uses(method: str) -> Tensor:
        return methods == METHODS.index(method)

    steps = (images.sizes.double() / sizes)[..., None]
    places = torch.arange(0.5, side, dtype=torch.float64, device=device)[:, None]
    centres = places * steps - 0.5
    if "nearest-exact" in possible:  # bilinear, at whole pixels. Dividing last keeps the ties exact
        nearest = (places * images.sizes[..., None] / sizes[..., None]).floor()
        centres = torch.where(uses("nearest-exact"), nearest, centres)
    # Area and bilinear average a box, which is as wide as a new pixel or as an old one.
    widths = torch.where(uses("area"), steps, 1)
    reaches = torch.where(uses("bicubic"), 2, (widths + 1) / 2)
    antialiased = [method for method in LOBES if method in possible]
    for method in antialiased:
        reaches = torch.where(uses(method), LOBES[method] * steps.clamp(min=1), reaches)
    spans = [shrinking, *(2 * LOBES[method] * max(1, shrinking) for method in antialiased)]
    taps = max(math.ceil(max(spans)) + 1, CUBIC_TAPS)
    sources = (centres - reaches).floor() + torch.arange(1, taps + 1, device=device)
    distances = (sources - centres).abs()
    boxes = (reaches - distances).clamp(min=0).minimum(widths.clamp(max=1)) / widths
    weights = torch.where(uses("bicubic"), _cubic(distances, -0.75), boxes)
    inside = sources.long().clamp(min=0).minimum(images.sizes[..., None] - 1)
    for method in antialiased:
        # Where OpenCV repeats the edge, Pillow leaves those taps out.
        window = _pillows_filter(method, distances / steps.clamp(min=1)) * (inside == sources)
        weights = torch.where(uses(method), window / window.sum(3, keepdim=True).clamp(min=0.1), weights)
    return Canvases(resampled(images.pixels, inside, weights.float()), sizes)


def _pillows_filter(method: str, distance: Tensor) -> Tensor:
    if method == "lanczos":
        return distance.sinc() * (distance / 3).sinc() * (distance < 3)
    return _cubic(distance, -0.5) if method == "antialiased bicubic" else (1 - distance).clamp(min=0)


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys' kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance.square() + 1
    far = -a * (1 - distance) * (2 - distance).clamp(min=0).square()
    return torch.where(distance < 1, near, far)
