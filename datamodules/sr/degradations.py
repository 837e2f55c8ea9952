"""The options of `data.degradation`: how a photo becomes a model's input."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.random import Generator

from taskzoo.core.bicubic import reduce_pixels
from taskzoo.datamodules.sr.real_world import single
from taskzoo.datamodules.sr.real_world.drawing import Ranges, draw_damage
from taskzoo.io.images import Pixels
from taskzoo.io.images.pixels import white

#: Each option, and how it is described to the user.
DegradationKind = Literal["bicubic", "real", "noise", "jpeg"]
KINDS = {
    "bicubic": "bicubic reduction",
    "real": "Real-ESRGAN's degradations",
    "noise": "Gaussian noise",
    "jpeg": "JPEG compression",
}
#: Real-ESRGAN degrades 400 px to train on 256, so that most crops lie away from the filters' borders.
REAL_CONTEXT = 400 / 256
JPEG_BLOCK = 8
#: An image within this mean distance of MATLAB's reduction, on 0..1, was made by some such resizing.
RESIZING_TOLERANCE = 2 / 255


def as_floats(pixels: Pixels) -> Pixels:
    return np.divide(pixels, white(pixels.dtype), dtype=np.float32, order="C")


def is_reduction(low: Pixels, high: Pixels, scale: int) -> bool:
    """Tell whether `low` is only a smaller copy of `high`, with no damage of its own."""
    reduced = as_floats(reduce_pixels(high, scale))
    return low.shape == reduced.shape and bool(np.abs(as_floats(low) - reduced).mean() < RESIZING_TOLERANCE)


@dataclass(frozen=True)
class Degradation:
    """`ranges` are those of `real`. `SuperResolutionData` documents the other fields."""

    kind: DegradationKind
    scale: int
    noise_sigma: float
    jpeg_quality: int
    ranges: Ranges = Ranges()

    def __str__(self) -> str:
        is_reduced_first = self.kind in ("noise", "jpeg") and self.scale > 1
        return f"{KINDS['bicubic']} and " * is_reduced_first + KINDS[self.kind]

    @property
    def is_random(self) -> bool:
        """Whether each draw of a sample differs, in its damage or in where a crop meets JPEG's blocks."""
        return self.kind != "bicubic"

    def idle_arguments(self) -> dict[str, str]:
        """Return the settings of the other kinds."""
        return {
            name: f"It is for data.degradation={kind}, not {self.kind}. Set that, or leave it out."
            for name, kind in (("noise_sigma", "noise"), ("jpeg_quality", "jpeg"))
            if kind != self.kind
        }

    def context(self, side: int) -> int:
        """Return the side that is degraded to cut a training crop of `side` from. Both are low-resolution."""
        return math.ceil(side * REAL_CONTEXT) if self.kind == "real" else side + JPEG_BLOCK

    def apply(self, high: Pixels, random: Generator) -> Pixels:
        """Return the input for a photo whose sides are multiples of the scale."""
        if self.kind == "real":
            damage = draw_damage(self.ranges, high.shape, self.scale, random, keyed_noise=False)
            return single.damaged(as_floats(high), damage)
        low = high if self.scale == 1 else reduce_pixels(high, self.scale)
        if self.kind == "jpeg":
            return single.compressed(as_floats(low), self.jpeg_quality)
        if self.kind == "noise":
            # Neither clipped nor rounded, as in the papers.
            noise: Pixels = random.standard_normal(low.shape, np.float32) * (self.noise_sigma / 255)
            return as_floats(low) + noise
        return low
