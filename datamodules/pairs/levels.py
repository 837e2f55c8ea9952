"""The levels of a pair of deep images, which put the truth on its input's scale."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from taskzoo.datamodules.pairs.pairing import Pair
from taskzoo.io.files import file_version
from taskzoo.io.images import Levels, Normalise, Pixels, probe_image, read_counts
from taskzoo.io.images.levels import find_levels
from taskzoo.io.images.pixels import UINT8
from taskzoo.io.images.stacks import probe_stack

#: Exposures are compared on thumbnails of this side, in which little noise or blur is left.
THUMBNAIL = 16
#: Two sides have one exposure if their means differ by less than this share of the input's range,
SAME_MEAN = 0.1
#: and the truth's range is at most so many times the input's.
SAME_SPAN = 2


class PairLevels(NamedTuple):
    low: Levels
    high: Levels
    extent: tuple[float, float]  # the truth's darkest and brightest value, once it is normalised


class _Side(NamedTuple):
    """An image, or one channel of a stack."""

    levels: Levels | None
    dtype: np.dtype[np.generic]
    thumbnails: Pixels
    extent: Pixels  # in counts


def levels_of(item: Pair, normalise: Normalise) -> PairLevels | None:
    """Return None if both sides keep their type's range. Without a file for the input, the truth stands in."""
    if normalise == "range":
        return None
    stack = probe_stack(item.files[0]) if item.plane is not None else None
    channel = stack.channel_of(item.plane or 0) if stack else None
    return _levels(item.files, channel, normalise, tuple(map(file_version, item.files)))


@functools.lru_cache(maxsize=4096)
def _levels(
    files: tuple[Path, ...], channel: int | None, normalise: Normalise, _versions: object
) -> PairLevels | None:
    if normalise == "auto" and channel is None and all(probe_image(file).dtype == UINT8 for file in files):
        return None
    sides = [_measure(file, channel, normalise) for file in files]
    truth, given = sides[0], sides[-1]
    if truth.levels is None and given.levels is None:
        return None
    low = given.levels or Levels.of_type(given.dtype)
    high = _matched(truth, given, low)
    darkest, brightest = high.to_unit(truth.extent).tolist()
    return PairLevels(low, high, (darkest, brightest if brightest > darkest else darkest + 1))


def _matched(truth: _Side, given: _Side, low: Levels) -> Levels:
    """Return the truth's levels, such that outputs come out in the input's counts.

    A truth of another exposure is fitted to the input. Its own percentiles would not do, as noise widens the input's.
    """
    own = truth.levels or Levels.of_type(truth.dtype)
    x, y = truth.thumbnails, given.thumbnails
    if abs(x.mean() - y.mean()) < SAME_MEAN * low.span and own.span <= SAME_SPAN * low.span:
        return low._replace(dtype=truth.dtype)
    covariance = ((x - x.mean()) * (y - y.mean())).mean()
    if covariance <= 0:  # the two do not show the same, as with another stain
        return own
    per_count = x.var() / covariance
    black = float(x.mean() + (low.black - y.mean()) * per_count)
    return Levels(black, black + float(low.span * per_count), truth.dtype)


def _measure(file: Path, channel: int | None, normalise: Normalise) -> _Side:
    planes: Iterator[Pixels]
    if channel is not None and (stack := probe_stack(file)):
        numbers = stack.sampled_planes(channel)
        levels, planes = stack.levels(numbers[0], normalise), map(stack.read, numbers)
    else:
        counts = read_counts(file).pixels
        levels, planes = find_levels(counts, normalise), iter([counts])
    thumbnails, extremes = [], []
    for plane in planes:
        grey = plane.mean(2, dtype=np.float32)
        thumbnails.append(cv2.resize(grey, (THUMBNAIL, THUMBNAIL), interpolation=cv2.INTER_AREA))
        extremes += [plane.min(), plane.max()]
    extent = np.array([min(extremes), max(extremes)])
    return _Side(levels, extent.dtype, np.array(thumbnails, np.float64), extent)
