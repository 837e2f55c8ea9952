"""Grids of samples, and the steps by which one of them is denoised."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from taskzoo.core.pictures import beside, captioned, fit, grid, stacked, under_text
from taskzoo.tasks.diffusion.sampling import State

WIDEST_GRID = 16
PROMPT_COLUMNS = 8
PROMPT_ROWS = 8
TRAJECTORY_FRAMES = 10


def tile(image: Tensor) -> Tensor:
    return fit(image, least=64, most=256)


def sample_grid(images: Sequence[Tensor], turns: Sequence[str] = (), noun: str = "") -> Tensor:
    """Lay images in 0..1 out nearly square. Classes that take `turns` keep to columns, and prompts get rows."""
    period = len(turns)
    if noun == "prompt" and turns:
        parts = [[tile(each) for each in images[turn::period]] for turn in range(min(period, len(images)))]
        blocks = [
            under_text(grid(part, PROMPT_COLUMNS), prompt) for part, prompt in zip(parts, turns, strict=False)
        ]
        return grid(blocks, math.ceil(len(blocks) / PROMPT_ROWS))
    columns = math.ceil(math.sqrt(len(images)))
    if 1 < period <= WIDEST_GRID:
        columns = period * max(1, columns // period)
    return grid([tile(image) for image in images], columns)


def preview_pictures(
    states: Sequence[State],
    decode: Callable[[Tensor], Tensor],
    position_name: str,
    turns: Sequence[str],
    noun: str,
) -> dict[str, Tensor]:
    """Return the finished samples, and the first one's noisy image above its estimate along the way."""
    frames = []
    for index in np.linspace(0, len(states) - 1, min(len(states), TRAJECTORY_FRAMES)).round().astype(int):
        position, level, noisy, clean = states[index]
        pair = (decode(torch.stack([level.input_scale * noisy[0], clean[0]])) + 1) / 2
        caption = f"{position_name}={round(position, 2 if position > 1 else 3):g}"
        frames.append(captioned(stacked([tile(each) for each in pair]), caption))
    samples = (decode(states[-1].clean) + 1) / 2
    return {"samples": sample_grid(list(samples), turns, noun), "trajectory": beside(frames)}
