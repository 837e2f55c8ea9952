"""A chamber's size from its contour, and its function from its sizes. Research software, not a medical device.

A contour is N x 2 in mm, from one hinge of the valve to the other. A straight line closes it. Pixels may be oblong,
so multiply x and y by their own spacings first. Ratios hold in any unit that is the same along both.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from taskzoo.errors import UserError

Array = NDArray[np.float64]

DISCS = 20
MM3_PER_ML = 1000
#: The wall is smoothed at so many evenly spaced points, by quintics through so many of them at a time.
WALL_POINTS = 201
WALL_WINDOW = 25


class Discs(NamedTuple):
    """A contour that is cut into equal slabs along its long axis, from the valve to the apex."""

    long_axis: float
    widths: Array  # at the slabs' middles

    @classmethod
    def of(cls, contour: ArrayLike) -> "Discs":
        """The long axis runs from the middle between the hinges to the farthest point."""
        points = _as_points(contour)
        points = points - (points[0] + points[-1]) / 2
        x, y = points[np.hypot(*points.T).argmax()]
        if not (length := math.hypot(x, y)):
            return cls(0.0, np.zeros(DISCS))
        along, across = np.array([[x, y], [-y, x]]) @ np.vstack([points, points[:1]]).T / length
        heights = along - length * (np.arange(DISCS)[:, None] + 0.5) / DISCS
        # Each edge that crosses a slab's middle adds its place on the way up, and takes it off on the way down.
        crossings = np.diff((heights > 0).astype(int))
        places = across[:-1] - np.diff(across) * heights[:, :-1] / np.where(crossings, np.diff(along), 1)
        return cls(length, np.abs((crossings * places).sum(1)))

    def volume(self, other: "Discs") -> float:
        """Return mL, with each disc an ellipse of these widths and the `other` view's."""
        thickness = max(self.long_axis, other.long_axis) / DISCS
        return float(math.pi / 4 * thickness * (self.widths @ other.widths) / MM3_PER_ML)


def area(contour: ArrayLike) -> float:
    """Return the mm² within the closed contour."""
    x, y = _as_points(contour).T
    return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)


def curve_length(curve: ArrayLike) -> float:
    """Return the mm along any curve as it is, without a closing line."""
    return float(_distances_along(_as_points(curve))[-1])


def wall_length(contour: ArrayLike) -> float:
    """Return `curve_length` after smoothing, since jitter lengthens a curve, and a short one most."""
    from scipy.signal import savgol_filter  # slow to import

    points = _as_points(contour)
    along = _distances_along(points)
    even = [np.interp(np.linspace(0, along[-1], WALL_POINTS), along, values) for values in points.T]
    return curve_length(savgol_filter(even, WALL_WINDOW, 5).T)


def disc_volume(contour: ArrayLike) -> float:
    """Return mL by the method of discs in a single plane, which takes each disc for round."""
    discs = Discs.of(contour)
    return discs.volume(discs)


def biplane_volume(four_chamber: ArrayLike, two_chamber: ArrayLike) -> float:
    """Return mL by the method of discs in two planes, with the longer of their long axes."""
    return Discs.of(four_chamber).volume(Discs.of(two_chamber))


def area_length_volume(contour: ArrayLike) -> float:
    """Return the mL of an ellipsoid with the contour's area and long axis."""
    return 8 * area(contour) ** 2 / (3 * math.pi * Discs.of(contour).long_axis) / MM3_PER_ML


def teichholz_volume(diameter: float) -> float:
    """Return mL from a diameter in mm. It assumes a normal shape, so prefer discs."""
    return 7 * (diameter / 10) ** 3 / (2.4 + diameter / 10)


def ejection_fraction(edv: float, esv: float) -> float:
    """Return percent, from the volumes at end-diastole and end-systole."""
    return -percent_change(edv, esv)


def fractional_shortening(ed_diameter: float, es_diameter: float) -> float:
    """Return percent."""
    return -percent_change(ed_diameter, es_diameter)


def strain(ed_contour: ArrayLike, es_contour: ArrayLike) -> float:
    """Return one view's longitudinal strain in percent, which is negative. Global strain averages three views."""
    return percent_change(wall_length(ed_contour), wall_length(es_contour))


def percent_change(before: float, after: float) -> float:
    return 100 * (after / before - 1) if before else math.nan


def _distances_along(points: Array) -> Array:
    return np.concatenate([[0], np.cumsum(np.hypot(*np.diff(points, axis=0).T))])


def _as_points(contour: ArrayLike) -> Array:
    points = np.asarray(contour, np.float64)
    if points.ndim != 2 or points.shape[1] != 2 or len(points) < 2:
        raise UserError(f"A contour must be N x 2 positions, at least two, but its shape is {points.shape}.")
    if not np.isfinite(points).all():
        raise UserError("A contour must have finite positions. Leave out those that were not found.")
    return points
