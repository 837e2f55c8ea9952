"""Chooses the frames of a video that are most worth labelling, with a network's answers or without any.

With answers, a frame's doubt is the sum of its worst animal's jumps, implausible pose and low confidence, and of
animals that flicker. Each pick lowers the worth of its neighbours and of frames that look like it, so that one lasting
fault does not take all the picks.
"""

import logging
import warnings
from collections.abc import Iterable
from math import ceil
from pathlib import Path

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from taskzoo.datamodules.keypoints import media
from taskzoo.datamodules.keypoints.drawing import as_image
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.tasks.keypoints.outputs.results import Indices, Result

log = logging.getLogger(__name__)

Mask = NDArray[np.bool_]

#: An animal whose surest points stay below this share of their best in the video is taken not to be there.
FAINT = 0.35
#: A point's expected place is its median over so many frames.
WINDOW = 7
#: A move or a stretch of this share of the animal's size always counts as small.
SMALL = 0.1
#: So many frames are looked at for each that is chosen: once the most doubtful, and once evenly spread.
CANDIDATES = 3
#: What is left of a frame's worth once one that looks the same, or one next to it, has been chosen.
REPEATED = 0.2
#: The worth of a frame without any doubt. Such frames are chosen by their looks alone.
LEAST_WORTH = 0.1
THUMBNAIL = 48
#: A frame whose grey levels all lie within so many is blank.
BLANK = 8
#: Without a network, at least so many evenly spread frames are compared.
SAMPLED = 500


def frames_to_correct(result: Result, count: int) -> list[int]:
    """Return the places in `result.frames` of up to `count` doubtful frames that show an animal and look unlike."""
    is_there = _shows_an_animal(result)
    if not is_there.any():
        log.warning(
            "The network finds nothing in %s, so its frames are picked by their looks alone.", result.file
        )
        return first_frames(result.file, result.frames, count)
    places = np.unique(result.places[is_there])
    if len(places) <= count:
        return [int(place) for place in places]
    worth = LEAST_WORTH + doubts(result, is_there)[places]
    parts = np.array_split(np.arange(len(places)), min(CANDIDATES * count, len(places)))
    worst = np.argsort(-worth, kind="stable")[: CANDIDATES * count]
    candidates = np.union1d(worst, [part[worth[part].argmax()] for part in parts])
    places = places[candidates]
    looks, is_blank = _thumbnails(result.file, (result.frames[place] for place in places))
    worth = np.where(is_blank, 0, worth[candidates])
    unlike = np.median(np.linalg.norm(looks - looks.mean(0), axis=1)) + 1e-6
    chosen: list[int] = []
    while len(chosen) < count and worth.any():
        best = worth.argmax()
        chosen.append(int(places[best]))
        novelty = (np.linalg.norm(looks - looks[best], axis=1) / unlike).clip(REPEATED, 1)
        worth = worth / worth[best] * novelty * np.where(abs(places - places[best]) <= 2, REPEATED, 1)
        worth[best] = 0
    return sorted(chosen)


def _shows_an_animal(result: Result) -> Mask:
    """Tell for each row whether something is there. A network for one animal also answers in an empty frame."""
    confidence = np.nan_to_num(result.peaks[..., 2])
    if not len(confidence):
        return np.zeros(0, bool)
    strength = np.sort(confidence, 1)[:, -ceil(confidence.shape[1] / 3) :].mean(1)
    return np.asarray(strength >= max(result.namer.min_confidence, FAINT * np.percentile(strength, 99)))


def doubts(result: Result, is_there: Mask) -> Array:
    """Rate each frame by its worst animal, and by animals that flicker. From about 1 up, something is amiss."""
    confidence = np.nan_to_num(result.peaks[..., 2])
    for row in range(len(result.curves or ())):  # a curve's weakest stretch says more than its peak
        for name, curve in result.traced(row).items():
            confidence[row, result.namer.names.index(name)] = np.nan_to_num(curve.confidence)
    is_found = (confidence >= result.namer.min_confidence) & is_there[:, None]
    is_found &= [name not in result.namer.curves for name in result.namer.names]
    points = np.where(is_found[..., None], result.peaks[..., :2], np.nan)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of points that are never found
        size = np.nanmedian(np.linalg.norm(np.nanmax(points, 1) - np.nanmin(points, 1), axis=1))
        small = float(np.fmax(SMALL * size, 2))
        of_rows = _jumps(points, result.runs(), small) + _distortions(points, small)
    usual = np.median(confidence[is_there], 0).clip(1e-6)
    of_rows += 2 * (1 - confidence / usual).clip(0).mean(1)
    of_frames = np.zeros(len(result.frames))
    np.maximum.at(of_frames, result.places[is_there], of_rows[is_there])
    counts = np.bincount(result.places[is_there], minlength=len(result.frames))
    return np.asarray(of_frames + 2 * abs(counts - np.median(_windows(counts), -1)))


def _windows(values: NDArray[np.generic]) -> Array:
    """Return the `WINDOW` values around each along a new last axis."""
    margins = [(WINDOW // 2, WINDOW // 2)] + [(0, 0)] * (values.ndim - 1)
    return np.asarray(sliding_window_view(np.pad(values, margins, mode="edge"), WINDOW, 0))


def _jumps(points: Array, runs: Iterable[Indices], small: float) -> Array:
    """Rate each row by the point that lies farthest from where the frames around it have it."""
    offsets = np.zeros(len(points))
    steps = np.zeros(len(points))
    for run in runs:
        for track in points[run].swapaxes(0, 1):
            expected = np.nanmedian(_windows(track), -1)
            offsets[run] = np.fmax(offsets[run], np.linalg.norm(track - expected, axis=1))
            steps[run[1:]] = np.fmax(steps[run[1:]], np.linalg.norm(np.diff(expected, axis=0), axis=1))
    # A jump that lasts shows only as a step. That counts less, as it is also how a point comes back.
    return np.asarray(np.maximum(offsets, steps / 3) / max(small, float(np.median(steps))))


def _distortions(points: Array, small: float) -> Array:
    """Rate each row by the point whose distances to the others differ most from their usual ones in the video."""
    worst = np.zeros(len(points))
    for point in range(points.shape[1]):
        distances = np.linalg.norm(np.delete(points, point, 1) - points[:, point, None], axis=2)
        deviations = abs(distances - np.nanmedian(distances, 0))
        scales = np.fmax(5 * np.nanmedian(deviations, 0), 2 * small)
        worst = np.fmax(worst, np.nanmean(deviations / scales, 1))
    return worst


def first_frames(file: Path, frames: range, count: int) -> list[int]:
    """Return the places in `frames` of up to `count` typical ones, one of each kind that k-means tells apart."""
    from scipy.cluster.vq import kmeans2  # slow to import

    places = np.unique(np.linspace(0, len(frames) - 1, max(SAMPLED, CANDIDATES * count)).round().astype(int))
    looks, is_blank = _thumbnails(file, (frames[place] for place in places))
    if is_blank.all():
        return []
    # What most frames agree on is the background. A frame in which nothing stands out from it is empty.
    contrast = abs(looks - np.median(looks[~is_blank], 0)).max(1)
    is_shown = ~is_blank & (contrast >= FAINT * np.percentile(contrast[~is_blank], 75))
    looks, distinct = np.unique(looks[is_shown], axis=0, return_index=True)
    places = places[is_shown][distinct]
    if len(places) > count:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of an empty cluster, whose centre still has a nearest frame
            centres, _ = kmeans2(looks, count, minit="++", seed=0)
        nearest: list[int] = []
        for centre in centres:
            distances = np.linalg.norm(looks - centre, axis=1)
            distances[nearest] = np.inf
            nearest.append(int(distances.argmin()))
        places = places[nearest]
    return sorted(map(int, places))


def _thumbnails(file: Path, numbers: Iterable[int]) -> tuple[NDArray[np.float32], Mask]:
    """Return each frame as a row of grey levels, and whether it is blank."""
    looks = []
    is_blank = []
    for number in numbers:
        grey = np.asarray(as_image(media.read(file, number, normalise="auto")).convert("L"), np.float32)
        looks.append(cv2.resize(grey, (THUMBNAIL, THUMBNAIL), interpolation=cv2.INTER_AREA).ravel())
        is_blank.append(np.ptp(grey) < BLANK)
    return np.stack(looks).astype(np.float32), np.array(is_blank)
