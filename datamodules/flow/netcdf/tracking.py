"""Finds where a pair of fields gave the network nothing to track, so that its wind there is only a guess."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from taskzoo.datamodules.flow.batch import Floats
from taskzoo.datamodules.flow.winds import Grid, regrid
from taskzoo.measures.matching import local_correlation

#: The values of a flag are the positions of these.
FLAG_MEANINGS = ("tracked", "featureless", "unmatched", "missing", "near_gap")
TRACKED, FEATURELESS, UNMATCHED, MISSING, NEAR_GAP = range(len(FLAG_MEANINGS))
#: The side, in cells, of the square that must show some contrast.
CONTRAST_WINDOW = 9
#: Equalised values that differ by less than this differ only by rounding.
LEAST_CONTRAST = 1e-5
#: The side of the square in which the frames must match. In a smaller one, noise would match by chance.
MATCH_WINDOW = 15
LEAST_CORRELATION = 0.3
#: A network sees a gap as a black shape that stands still, which drags the winds up to 20 cells from it.
GAP_WINDOW = 41
#: The share of that square that may be missing. A lost scan line is more, and a few stray cells are less.
HARMLESS_GAP = 0.01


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
    flags[ndimage.uniform_filter(lacks, GAP_WINDOW, output=np.float32) > HARMLESS_GAP] = NEAR_GAP
    before, after = (np.where(lacks, np.float32("nan"), each) for each in (first, second))
    flags[~(local_correlation(before, after, flow, MATCH_WINDOW) >= LEAST_CORRELATION)] = UNMATCHED
    flags[highest - lowest < LEAST_CONTRAST] = FEATURELESS
    return np.where(missing, MISSING, _resized(flags, missing.shape)).astype(np.int8)


def _resized(values: Any, shape: tuple[int, ...]) -> Any:
    """Take the nearest cells, keeping the corners as `regrid` does."""
    rows, columns = (
        np.linspace(0, old - 1, new).round().astype(int) for old, new in zip(values.shape, shape, strict=True)
    )
    return values[rows[:, None], columns]
