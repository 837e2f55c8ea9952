"""Finds where a pair of fields gave the network nothing to track, so that its wind there is only a guess."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from taskzoo.datamodules.flow.batch import Floats
from taskzoo.datamodules.flow.winds import Grid, regrid

#: The values of a flag are the positions of these.
FLAG_MEANINGS = ("tracked", "featureless", "unmatched", "missing")
TRACKED, FEATURELESS, UNMATCHED, MISSING = range(len(FLAG_MEANINGS))
#: The side, in cells, of the square that must show some contrast.
CONTRAST_WINDOW = 9
#: Equalised values that differ by less than this differ only by rounding.
LEAST_CONTRAST = 1e-5
#: The side of the square in which the frames must match. In a smaller one, noise would match by chance.
MATCH_WINDOW = 15
LEAST_CORRELATION = 0.3
#: At least this much of that square must have values in both frames.
LEAST_SHARE = 0.1


def tracking_flags(first: Floats, second: Floats, flow: Floats, missing: Any, grid: Grid) -> NDArray[np.int8]:
    """Flag each cell of the file's `grid`, on which `missing` is. The frames and their flow may be on another.

    A featureless place is flat, as a radar's dry areas are. In an unmatched one the flow does not lead to the same
    pattern: it is noise, or has left the grid, or was not followed.
    """
    seen = grid._replace(height=first.shape[0], width=first.shape[1])
    lacks = np.isnan(regrid(np.where(missing, np.float32("nan"), 0), seen))
    highest = ndimage.maximum_filter(np.where(lacks, 0, first), CONTRAST_WINDOW)
    lowest = ndimage.minimum_filter(np.where(lacks, 1, first), CONTRAST_WINDOW)
    flags = np.full(first.shape, TRACKED, np.int8)
    flags[~(_correlation(first, second, flow, lacks) >= LEAST_CORRELATION)] = UNMATCHED
    flags[highest - lowest < LEAST_CONTRAST] = FEATURELESS
    return np.where(missing, MISSING, _resized(flags, missing.shape)).astype(np.int8)


def _correlation(first: Floats, second: Floats, flow: Floats, lacks: Any) -> Any:
    """Correlate the detail of `first` around each cell with that of `second` where the flow leads."""
    ends = np.indices(first.shape, np.float32) + flow[::-1]
    arrived = ndimage.map_coordinates(np.where(lacks, np.nan, second), ends, order=1, cval=np.nan)
    known = ~lacks & np.isfinite(arrived)

    def local_mean(values: Any) -> Any:
        return cv2.blur(np.where(known, values, np.float32(0)), (MATCH_WINDOW, MATCH_WINDOW))

    with np.errstate(divide="ignore", invalid="ignore"):
        share = local_mean(np.float32(1))
        before, after = (each - local_mean(each) / share for each in (first, arrived))
        correlation = local_mean(before * after) / np.sqrt(local_mean(before**2) * local_mean(after**2))
    return np.where(share >= LEAST_SHARE, correlation, np.nan)


def _resized(values: Any, shape: tuple[int, ...]) -> Any:
    """Take the nearest cells, keeping the corners as `regrid` does."""
    rows, columns = (
        np.linspace(0, old - 1, new).round().astype(int) for old, new in zip(values.shape, shape, strict=True)
    )
    return values[rows[:, None], columns]
