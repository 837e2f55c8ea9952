"""Which counts of a deep image stand for black and white, where its type's own range would leave it dark."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from taskzoo.io.images.pixels import FLOAT32, UINT8, Pixels, white

#: `range` takes the largest value of the type for white, `percentile` goes by each file's own counts, and `auto` does
#: so for a deep file that does not fill its type.
Normalise = Literal["auto", "range", "percentile"]

PERCENTILES = (0.1, 99.9)
#: An image fills its type if its upper percentile is above this share of it, which 14 bits in 16 never reach.
FILLED = 0.25
#: Floats may leave 0..1 by this much, as after a resizing, and still count as within it.
FLOAT_TOLERANCE = 1e-3
#: Percentiles are taken from a grid of about this many pixels.
SAMPLED_PIXELS = 2**18


class Levels(NamedTuple):
    """The counts that become 0 and 1, and the type that holds them. Counts beyond them are not clipped."""

    black: float
    white: float
    dtype: np.dtype[Any]

    @classmethod
    def of_type(cls, dtype: np.dtype[Any]) -> "Levels":
        return cls(0, white(dtype), dtype)

    @property
    def span(self) -> float:
        return self.white - self.black

    def to_unit(self, counts: Pixels) -> Pixels:
        values: Pixels = np.subtract(counts, self.black, dtype=FLOAT32)
        values /= np.float32(self.span)
        return values

    def to_counts(self, values: Pixels) -> Pixels:
        counts = values * np.float32(self.span) + np.float32(self.black)
        if self.dtype.kind == "u":
            counts = np.rint(counts).clip(0, white(self.dtype))
        return counts.astype(self.dtype)


def find_levels(counts: Pixels, normalise: Normalise) -> Levels | None:
    """Return the levels of H x W x C counts, or None if they keep their type's range. Colours share theirs."""
    if normalise == "range" or (normalise == "auto" and counts.dtype == UINT8):
        return None
    sample = thinned(counts)
    low, high = np.percentile(sample.astype(np.float64), PERCENTILES).tolist()
    is_in_range = counts.dtype.kind == "u" or is_within_unit(counts)
    if normalise == "auto" and is_in_range and high > FILLED * white(counts.dtype):
        return None
    if high <= low:  # a few bright spots, or none
        low, high = float(counts.min()), float(counts.max())
    if high > low:
        return Levels(low, high, counts.dtype)
    return None if is_in_range else Levels(low, low + max(1, abs(low)), counts.dtype)


def thinned(pixels: Pixels, most: int = SAMPLED_PIXELS) -> Pixels:
    """Return an even grid of about `most` pixels. Its step is odd, and so meets all colours of a sensor's mosaic."""
    step = math.ceil(math.sqrt(pixels.shape[0] * pixels.shape[1] / most)) | 1
    return pixels[::step, ::step]


def is_within_unit(floats: Pixels) -> bool:
    return bool(floats.min() >= -FLOAT_TOLERANCE and floats.max() <= 1 + FLOAT_TOLERANCE)
