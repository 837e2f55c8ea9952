"""Noise as a table of quantiles, from which a hash of a key and each value's place picks one.

Unlike a generator's stream, that is the same on any device, in any batch and on a canvas of any size.
"""

import functools
from typing import TypeVar

import numpy as np
from scipy.special import ndtri, pdtr
from torch import Tensor

from taskzoo.io.images import Pixels

Int32 = TypeVar("Int32", Pixels, Tensor)

QUANTILE_BITS = 11
QUANTILES = 2**QUANTILE_BITS
#: The photons of a white pixel. The authors count an image's distinct levels instead, which comes to this for
#: photos, but drowns a flat crop in noise.
PHOTONS = 256
GAUSSIAN_ROW = 256


@functools.cache
def quantile_table() -> Pixels:
    """Return evenly spaced quantiles: a row of shot noise for each 8-bit level, then the standard normal's."""
    expected = np.arange(256)[:, None] * (PHOTONS / 255)
    chances = (np.arange(QUANTILES) + 0.5) / QUANTILES
    counts = np.stack([np.searchsorted(row, chances) for row in pdtr(np.arange(2 * PHOTONS), expected)])
    return np.vstack([(counts - expected) / PHOTONS, ndtri(chances)], dtype=np.float32)


def hashed_quantiles(key: Int32 | int, row: Int32, column: Int32, channel: Int32) -> Int32:
    """Return a column of the table for each place. The arguments broadcast."""
    bits: Int32 = _mixed(_mixed(row + key) ^ _mixed(~(3 * column + channel)))
    bits >>= 32 - QUANTILE_BITS
    bits &= QUANTILES - 1
    return bits


def _mixed(bits: Int32) -> Int32:
    """Spread every bit over the upper ones. The products wrap around."""
    bits = bits * 0x7FEB352D
    bits ^= bits >> 15
    bits *= 0x2C1B3C6D
    return bits
