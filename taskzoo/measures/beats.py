"""Finds the beats in a chamber's size over time. Nothing here is counted in seconds, so it suits any heart rate."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage, signal

from taskzoo.measures.cardiac import Array

FEWEST_FRAMES = 5
#: The share of the frames that must have a size.
MIN_FOUND = 0.8
#: A chamber whose size swings by less than this share of itself stands still.
LEAST_SWING = 0.05
#: How alike successive sizes must be. Noise has a correlation of 0, and a beat of six frames one of 0.5.
LEAST_CORRELATION = 0.4
# These are shares of the cine's swing.
PROMINENCE = 0.4  # of an end-systole
SPIKE = 0.7  # a lone frame so far from its neighbours is a wrong contour
SHORTFALL = 0.15  # by which the first end-diastole and the last end-systole may fall short of the others
# These are shares of a beat's frames.
SMOOTHING = 0.2
LONGEST_GAP = 0.1  # that may lie within a beat's ejection, or within `MARGIN` of it
MARGIN = 0.25


class Beat(NamedTuple):
    """The frames of an end-diastole and of the end-systole after it: the largest and the smallest cavity."""

    ed: int
    es: int


class Rhythm(NamedTuple):
    beats: list[Beat]  # the whole ones
    period: float = math.nan  # frames from beat to beat; NaN with fewer than two
    note: str = ""  # why there is no beat, or what is doubtful


def find_beats(sizes: ArrayLike, min_found: float = MIN_FOUND) -> Rhythm:
    """Find the beats in the volume of each frame, which is NaN where the chamber was not found."""
    values = np.array(sizes, np.float64)
    found = int(np.isfinite(values).sum())
    if len(values) < FEWEST_FRAMES:
        return Rhythm([], note=f"too few frames for a beat: {len(values)}")
    if found < (needed := max(FEWEST_FRAMES, math.ceil(round(min_found * len(values), 6)))):
        return Rhythm([], note=f"too few confident frames: {found} of {len(values)}, and {needed} are needed")
    filled = _filled(values)
    steady = ndimage.median_filter(filled, 3, mode="nearest")
    if _swing(steady) <= LEAST_SWING * steady.max():
        return Rhythm([], note=f"the chamber's size changes by less than {LEAST_SWING:.0%}")
    if _correlation(values) < LEAST_CORRELATION:
        return Rhythm([], note="the chamber's size jumps from frame to frame, and shows no beat")
    values[abs(filled - steady) > SPIKE * _swing(steady)] = math.nan
    curve = _filled(values)
    cycle = _cycle(steady)
    if (window := int(SMOOTHING * cycle) | 1) > 3:
        curve = signal.savgol_filter(curve, window, 2)
    whole = _whole_beats(curve)
    hidden = _near_long_gaps(values, cycle)
    beats = [_on_found_frames(beat, values) for beat in whole if not hidden[beat.ed : beat.es + 1].any()]
    if left_out := len(whole) - len(beats):
        return Rhythm(beats, _period(whole), f"{left_out} beat(s) left out, for frames without confidence")
    if len(beats) == 1:  # a probe that drifts can make one fall in size, and only a heart repeats it
        return Rhythm(beats, note="only one beat, so check in the plot that it is one")
    return Rhythm(beats, _period(whole), "" if beats else "no whole beat")


def _filled(values: Array) -> Array:
    known = np.flatnonzero(np.isfinite(values))
    return np.interp(np.arange(len(values)), known, values[known])


def _swing(curve: Array) -> float:
    return float(np.ptp(np.percentile(curve, (2, 98))))


def _correlation(values: Array) -> float:
    """Correlate each size with the next by their ranks, so that a few wrong ones matter little."""
    ranks = values[np.isfinite(values)].argsort(kind="stable").argsort()
    centred = ranks - ranks.mean()
    return float(centred[1:] @ centred[:-1] / (centred @ centred))


def _troughs(curve: Array) -> list[int]:
    """Return the frames of the deep minima. The last one need not be followed by a rise."""
    found, _ = signal.find_peaks(-np.append(curve, math.inf), prominence=PROMINENCE * _swing(curve))
    return list(found.tolist())


def _cycle(curve: Array) -> float:
    """Return a rough count of the frames in a beat."""
    troughs = _troughs(curve)
    return float(np.median(np.diff(troughs))) if len(troughs) > 1 else len(curve) / 2


def _whole_beats(curve: Array) -> list[Beat]:
    """Pair each trough with the peak before it. The cine may begin or end within an ejection, which is no beat."""
    beats = [Beat(start + int(curve[start:es].argmax()), es) for start, es in pairwise([0, *_troughs(curve)])]
    if not beats:
        return []
    falls = -np.diff(curve)
    reach = SHORTFALL * _swing(curve)
    peaks, troughs = curve[np.array(beats).T]
    first, last = beats[0], beats[-1]
    # A weak beat may be a cut one, unless the cine shows the chamber filling beyond that end of it.
    filling = PROMINENCE * _swing(curve)
    fills_before = peaks[0] - curve[: first.ed + 1].min() >= filling
    fills_after = curve[last.es :].max() - troughs[-1] >= filling
    # Scanners start a clip at the R wave, so a first frame counts if the fall has hardly begun.
    starts_late = first.ed == 0 and falls[0] > falls[: first.es].max() / 2
    starts_late |= len(beats) > 1 and not fills_before and peaks[0] < peaks[1:].min() - reach
    ends_early = last.es == len(falls) and falls[-1] > falls[last.ed :].max() / 2
    ends_early |= len(beats) > 1 and not fills_after and troughs[-1] > troughs[:-1].max() + reach
    return beats[int(starts_late) : len(beats) - int(ends_early)]


def _near_long_gaps(values: Array, cycle: float) -> NDArray[np.bool_]:
    """Return the frames whose end-diastole or end-systole may be a false one, as the true one is missing."""
    is_long = ndimage.binary_opening(np.isnan(values), np.ones(int(LONGEST_GAP * cycle) + 1))
    return np.asarray(ndimage.maximum_filter1d(is_long, 2 * math.ceil(MARGIN * cycle) + 1))


def _on_found_frames(beat: Beat, values: Array) -> Beat:
    known = np.flatnonzero(np.isfinite(values))
    return Beat(*(int(known[abs(known - frame).argmin()]) for frame in beat))


def _period(beats: list[Beat]) -> float:
    """Return the mean frames between end-systoles, which are sharper turns than end-diastoles.

    An interval far above the others spans a beat that was not seen, and is left out.
    """
    intervals = np.diff([beat.es for beat in beats])
    return float(intervals[intervals < 1.5 * np.median(intervals)].mean()) if len(intervals) else math.nan
