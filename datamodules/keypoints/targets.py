"""Draws heatmap targets and weights, touching only the cells that a label can change."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from taskzoo.datamodules.keypoints.geometry import Size
from taskzoo.datamodules.keypoints.labels import Array, Stroke, sample_stroke
from taskzoo.errors import check_within

STRIDES = (4, 2)
SAMPLES_PER_PATCH = 16

Levels = NDArray[np.uint8]


@dataclass(frozen=True)
class TargetStyle:
    """Standard deviations in cells, the same at both strides, and the weights at a label."""

    dot_sd: float = 4.0
    curve_sd: float = 2.0
    dot_weight_sd: float = 20.0
    curve_weight_sd: float = 10.0
    dot_weight: float = 80
    curve_weight: float = 20

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            check_within(f"task.targets.{key}", value, 0.5 if key.endswith("sd") else 1, 255)


def render(
    channels: Sequence[Sequence[Stroke]], size: Size, stride: int, style: TargetStyle, weighted: bool
) -> tuple[Levels, Levels]:
    """Return one target per channel and, if `weighted`, the greatest weight of any channel in each cell.

    Strokes and `size` are in pixels of the network's input.
    """
    cells = (size[0] // stride, size[1] // stride)
    targets = np.zeros((len(channels), *cells), np.uint8)
    weights = np.zeros((int(weighted), *cells), np.uint8)
    for target, strokes in zip(targets, channels, strict=True):
        for stroke in strokes:
            samples = sample_stroke(stroke._replace(points=stroke.points / stride))
            dot = len(samples) == 1
            _stamp(target, samples, 255, style.dot_sd if dot else style.curve_sd)
            if weighted and dot:
                _stamp(weights[0], samples, style.dot_weight - 1, style.dot_weight_sd)
            elif weighted:
                _stamp(weights[0], samples, style.curve_weight - 1, style.curve_weight_sd)
    return targets, weights + np.uint8(1)


def _stamp(canvas: Levels, samples: Array, peak: float, sd: float) -> None:
    """Raise `canvas` to floor(peak G(d)), where d is the distance to the nearest sample."""
    if peak < 1:
        return
    reach = sd * math.sqrt(2 * math.log(peak))  # beyond this distance the value rounds down to 0
    for start in range(0, len(samples), SAMPLES_PER_PATCH):
        x, y = samples[start : start + SAMPLES_PER_PATCH].T
        left = max(math.ceil(x.min() - reach), 0)
        right = min(int(x.max() + reach) + 1, canvas.shape[1])
        top = max(math.ceil(y.min() - reach), 0)
        bottom = min(int(y.max() + reach) + 1, canvas.shape[0])
        if left < right and top < bottom:
            across = np.square(np.arange(left, right) - x[:, None], dtype=np.float32)
            down = np.square(np.arange(top, bottom) - y[:, None], dtype=np.float32)
            squared = (down[:, :, None] + across[:, None]).min(0)
            patch = canvas[top:bottom, left:right]
            np.maximum(patch, (peak * np.exp(squared / (-2 * sd * sd))).astype(np.uint8), out=patch)
