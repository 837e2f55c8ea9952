"""Puts the samples of videos and series on a timeline, so that they can be split by time."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from taskzoo.core.data.splitter import Place
from taskzoo.datamodules.flow.batch import FlowItem
from taskzoo.datamodules.flow.netcdf.series import Window

SERIES_FORMATS = ("g5nr", "frames")


def places_in_turn(items: Sequence[FlowItem], overlap: int) -> list[Place]:
    """Take each source by itself. A sample shares a frame with the `overlap` samples after it."""
    counts: Counter[str] = Counter()
    places = []
    for item in items:
        position = counts[item.source]
        places.append(Place(item.source, item.name, (position, position + overlap)))
        counts[item.source] += 1
    return places


def places_by_time(windows: Sequence[Window]) -> list[Place]:
    """Join the series that show the same weather, such as a satellite's bands, or one day and the next."""
    if not windows:
        return []
    series: dict[str, list[Window]] = defaultdict(list)
    for window in windows:
        series[window.source].append(window)
    scene_of = _scenes(series)
    scenes: dict[str, list[Window]] = defaultdict(list)
    for source, members in series.items():
        scenes[scene_of[source]] += members
    clocks = {
        scene: (
            min(each.frames[0].seconds for each in members),
            statistics.median(map(Window.seconds, members)),
        )
        for scene, members in scenes.items()
    }
    places = []
    for window in windows:
        start, step = clocks[scene := scene_of[window.source]]
        first, last = (round((window.frames[end].seconds - start) / step) for end in (0, -1))
        places.append(Place(scene, window.name, (first, last)))
    return places


def _scenes(series: dict[str, list[Window]]) -> dict[str, str]:
    """Map each series to the first of those that it meets in both time and place, directly or through others."""
    extents = np.array([_extent(members) for members in series.values()])
    starts, ends = extents[:, 0::2], extents[:, 1::2]
    scenes = np.arange(len(series))
    for start, end in zip(starts, ends, strict=True):
        met = scenes[((starts < end) & (start < ends)).all(1)]
        scenes[np.isin(scenes, met)] = met.min()
    names = list(series)
    return {name: names[scene] for name, scene in zip(names, scenes, strict=True)}


def _extent(windows: Sequence[Window]) -> list[float]:
    """Return the least and the most time, latitude and longitude. Time reaches just past the next step."""
    times = windows[0].frames[0].seconds, windows[-1].frames[-1].seconds + 1.5 * windows[-1].seconds()
    grid = windows[0].frames[0].grid
    if grid.is_projected:  # the axes of two satellites do not compare
        return [*times, -np.inf, np.inf, -np.inf, np.inf]
    return [*times, *sorted((grid.south, grid.north)), *sorted((grid.west, grid.east))]
