"""Draws heatmap targets and weights, touching only the cells that a label can change."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from taskzoo.datamodules.keypoints.geometry import Size
from taskzoo.datamodules.keypoints.labels import Array, Stroke, sample_stroke

STRIDES = (4, 2)
SAMPLES_PER_PATCH = 16

Levels = NDArray[np.uint8]
Sd = Annotated[float, Field(ge=0.5, le=255)]
Weight = Annotated[float, Field(ge=1, le=255)]


@dataclass(frozen=True)
class TargetStyle:
    """The Gaussians that the network learns. Their widths are standard deviations in heatmap cells.

    Args:
        dot_sd: The width of a point's target.
        curve_sd: The width of a curve's target.
        dot_weight_sd, curve_weight_sd: How far from a point or a curve the `sum` loss weighs errors more.
        dot_weight, curve_weight: The `sum` loss's weight on a point or a curve, where the background has 1.
    """

    dot_sd: Sd = 4.0
    curve_sd: Sd = 2.0
    dot_weight_sd: Sd = 20.0
    curve_weight_sd: Sd = 10.0
    dot_weight: Weight = 80
    curve_weight: Weight = 20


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
