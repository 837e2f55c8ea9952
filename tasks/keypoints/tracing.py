"""Traces curves through their heatmaps. Below CurveTracer, positions are (x, y) in cells."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.interpolate import splev, splprep
from skimage.graph import MCP_Geometric
from skimage.measure import block_reduce

from taskzoo.datamodules.keypoints.geometry import transform
from taskzoo.datamodules.keypoints.labels import Array, polyline_lengths
from taskzoo.tasks.keypoints.anatomy import Route
from taskzoo.tasks.keypoints.prediction import Curve

Cells = NDArray[np.int64]  # n x (row, column)

END_WEIGHT = 10
CELL_VARIANCE = 0.15  # how far, squared, a path of whole cells strays from the ridge that it follows
FORBIDDEN = 1e3
#: The search for a path takes about 80 bytes for each cell, so it is given no more cells than this.
MOST_CELLS = 1536**2
MARGIN_CELLS = 64


class CurveTracer(NamedTuple):
    """One sample's heatmaps, peaks in source pixels and confidences, each by keypoint name."""

    maps: Mapping[str, NDArray[Any]]
    peaks: Mapping[str, Sequence[float]]
    confidence: Mapping[str, float]
    cells_to_source: Array
    sd: float

    def trace(self, name: str, route: Route, least: float) -> Curve:
        """Return the curve in source pixels; only its peak if it or an anchor is fainter than `least`."""
        weakest = float(np.min([self.confidence[each] for each in (name, *route.anchors)]))
        if not weakest >= least:
            return Curve(np.array([self.peaks[name]]), weakest)
        values = self.maps[name]
        if route.bridge is not None and route.bridge in self.maps:
            values = np.maximum(values, self.maps[route.bridge] ** 0.25)
        peaks = np.array([self.peaks[anchor] for anchor in route.anchors]).reshape(-1, 2)
        anchors = transform(np.linalg.inv(self.cells_to_source), peaks)
        curve = (_trace_large if values.size > MOST_CELLS else _trace)(values, anchors, route, self.sd)
        return Curve(transform(self.cells_to_source, curve.points), min(curve.confidence, weakest))


def _trace(values: NDArray[Any], anchors: Array, route: Route, sd: float) -> Curve:
    values = values.astype(float)
    return trace_between(values, anchors, route) if route.anchors else trace_ridge(values, route.vertices, sd)


def _trace_large(values: NDArray[Any], anchors: Array, route: Route, sd: float) -> Curve:
    """Trace within a window around the ridge. If that is still too large, on a coarser copy, and then refine."""
    strong = values >= values.max() / 2
    extents = [np.append(np.flatnonzero(strong.any(axis)), anchors[:, axis]) for axis in (0, 1)]
    left, top = (max(0, int(each.min()) - MARGIN_CELLS) for each in extents)
    right, bottom = (int(each.max()) + MARGIN_CELLS for each in extents)
    window = values[top:bottom, left:right]
    factor = math.ceil(math.sqrt(window.size / MOST_CELLS))
    origin = np.array([left, top]) + (factor - 1) / 2
    coarse = _trace(
        block_reduce(window, factor, np.max), (anchors - origin) / factor, route, max(sd / factor, 1)
    )
    points = coarse.points * factor + origin
    if factor > 1:
        # The ends stay, since the middle of what lies around an end is further along the ridge.
        points[1:-1] = [_onto_ridge(values, point, factor + math.ceil(3 * sd)) for point in points[1:-1]]
    return coarse._replace(points=points)


def _onto_ridge(values: NDArray[Any], point: Array, reach: int) -> Array:
    """Return the centre of mass of the cells within `reach` of `point`, or the point itself in a gap."""
    corner = (point.round().astype(int) - reach).clip(0)
    left, top = corner
    weights = values[top : top + 2 * reach + 1, left : left + 2 * reach + 1].clip(0).astype(float) ** 2
    return corner + np.array(ndimage.center_of_mass(weights)[::-1]) if weights.any() else point


def trace_between(values: Array, anchors: Array, route: Route) -> Curve:
    """Return the cheapest path through the anchors, smoothed."""
    cost = _cost(values, route.exponent)
    stops = anchors[:, ::-1].round().clip(0, np.array(values.shape) - 1).astype(np.int64)
    legs = []
    lines = list[Array]()
    for number, (start, end) in enumerate(pairwise(stops)):
        barrier = FORBIDDEN * _far_side(values.shape, stops) if route.cornered and number == 0 else 0
        legs.append(_cheapest(cost + barrier, start, end))
        lines.append(
            np.concatenate([anchors[[number]], legs[-1][1:-1, ::-1], anchors[[number + 1]]], dtype=float)
        )
    if route.cornered:
        points = np.concatenate([_fit(values, line, route.vertices // len(lines)) for line in lines])
    else:
        points = _fit(
            values, np.concatenate([lines[0], *(line[1:] for line in lines[1:])], dtype=float), route.vertices
        )
    return Curve(points, _confidence(values, np.concatenate(legs)))


def trace_ridge(values: Array, count: int, sd: float) -> Curve:
    """Follow the strongest ridge from end to end, or all the way round if it is a ring."""
    peak = np.unravel_index(values.argmax(), values.shape)
    regions, _ = ndimage.label(values >= values[peak] / 2, np.ones((3, 3)))
    ridge = regions == regions[peak]
    start = _farthest(ridge, np.array(peak))
    cost = np.where(ridge, _cost(values / max(values[peak], 1e-12), 4), np.inf)
    path = _cheapest(cost, start, _farthest(ridge, start))
    # The region reaches down to half the peak's height, which is beyond the curve's ends, so they are trimmed.
    heights = values[tuple(path.T)]
    high = np.flatnonzero(heights >= 0.9 * np.median(heights))
    path = path[high[0] : high[-1] + 1]
    path = np.concatenate([path, _way_back(cost, path, sd)])
    return Curve(_fit(values, path[:, ::-1].astype(float), count), _confidence(values, path))


def _cost(values: Array, exponent: int) -> Array:
    """No cell is free, or a path could wander over those that are."""
    return np.asarray((1 - values.clip(0, 1)) ** exponent + 1e-9)


def _cheapest(cost: Array, start: Cells, end: Cells) -> Cells:
    """Return the cheapest 8-connected path, which is empty if infinite costs bar the way."""
    search = MCP_Geometric(cost)
    totals, _ = search.find_costs([tuple(start)], [tuple(end)])
    return np.array(
        search.traceback(tuple(end)) if np.isfinite(totals[tuple(end)]) else [], np.int64
    ).reshape(-1, 2)


def _farthest(region: NDArray[np.bool_], start: Cells) -> Cells:
    distances, _ = MCP_Geometric(np.where(region, 1, np.inf)).find_costs([tuple(start)])
    return np.array(np.unravel_index(np.where(region, distances, -1).argmax(), region.shape))


def _way_back(cost: Array, path: Cells, sd: float) -> Cells:
    """Return a second path from the end of `path` to its start, if the ridge has one."""
    if len(path) < 8 * sd:
        return path[:0]
    row, column = path[len(path) // 2]
    rows, columns = np.indices(cost.shape)
    blocked = np.where(np.hypot(rows - row, columns - column) < 3 * sd, np.inf, cost)
    back = _cheapest(blocked, path[-1], path[0])[1:]
    # A broad blob has a second path too. Only a ring has a hole between the two paths.
    middle = ((path[len(path) // 2] + back[len(back) // 2]) // 2) if len(back) else path[0]
    return back if np.isinf(cost[tuple(middle)]) else path[:0]


def _far_side(shape: tuple[int, ...], stops: Cells) -> NDArray[np.bool_]:
    """The cells across the line from the corner to the middle of both ends, seen from the first end."""
    first, corner, last = stops
    direction = (first + last) / 2 - corner
    normal = np.array([-direction[1], direction[0]])
    rows, columns = np.indices(shape)
    side = (rows - corner[0]) * normal[0] + (columns - corner[1]) * normal[1]
    return np.asarray(side * ((first - corner) @ normal) < 0)


def _fit(values: Array, line: Array, count: int) -> Array:
    """Return `count` points of a smoothing spline that trusts the ends and the confident cells most."""
    line = line[np.diff(polyline_lengths(line), prepend=-1) > 1e-6]
    if len(line) < 4:
        return np.linspace(line[0], line[-1], count)
    heights = ndimage.map_coordinates(values, line[:, ::-1].T, order=1, mode="nearest")
    weights = np.maximum(heights / max(heights.max(), 1e-12), 0.1) ** 2
    allowance = CELL_VARIANCE * np.sum(weights**2)
    weights[[0, -1]] = END_WEIGHT
    (spline, _), *_ = splprep(line.T, weights, s=allowance, full_output=True)
    return np.stack(splev(np.linspace(0, 1, count), spline), 1)


def _confidence(values: Array, path: Cells) -> float:
    """Average the shortfall from 1 along the path in its fourth power, so that a gap weighs heavily."""
    return float(1 - np.mean((1 - values[tuple(path.T)].clip(0, 1)) ** 4) ** 0.25)
