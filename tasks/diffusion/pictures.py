"""Grids of samples, and the steps by which one of them is denoised."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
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


def preview_pictures(
    states: Sequence[State], decode: Callable[[Tensor], Tensor], position_name: str, period: int
) -> dict[str, Tensor]:
    """Return the finished samples, and the first one's noisy image above its estimate along the way."""
    frames = []
    for index in np.linspace(0, len(states) - 1, min(len(states), TRAJECTORY_FRAMES)).round().astype(int):
        position, level, noisy, clean = states[index]
        pair = (decode(torch.stack([level.input_scale * noisy[0], clean[0]])) + 1) / 2
        caption = f"{position_name}={round(position, 2 if position > 1 else 3):g}"
        frames.append(captioned(stacked([_tile(each) for each in pair]), caption))
    samples = (decode(states[-1].clean) + 1) / 2
    return {"samples": sample_grid(list(samples), period), "trajectory": beside(frames)}
