"""Grids of samples, and the steps by which one of them is denoised."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from taskzoo.core.pictures import beside, captioned, fit, grid, stacked
from taskzoo.tasks.diffusion.sampling import State

WIDEST_GRID = 16
TRAJECTORY_FRAMES = 10


def _tile(image: Tensor) -> Tensor:
    return fit(image, least=64, most=256)


def sample_grid(images: Sequence[Tensor], period: int = 0) -> Tensor:
    """Lay images in 0..1 out nearly square. Where `period` classes take turns, each column keeps to one."""
    columns = math.ceil(math.sqrt(len(images)))
    if 1 < period <= WIDEST_GRID:
        columns = period * max(1, columns // period)
    return grid([_tile(image) for image in images], columns)


def preview_pictures(states: Iterable[State], period: int) -> dict[str, Tensor]:
    """Return the finished samples, and the first one's noisy image above its estimate along the way."""
    frames = []
    for step, noisy, clean in states:
        frames.append(captioned(stacked([_tile((each[0] + 1) / 2) for each in (noisy, clean)]), f"t={step}"))
    shown = np.linspace(0, len(frames) - 1, min(len(frames), TRAJECTORY_FRAMES)).round().astype(int)
    return {
        "samples": sample_grid(list((clean + 1) / 2), period),
        "trajectory": beside([frames[index] for index in shown]),
    }
