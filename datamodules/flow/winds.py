"""From humidity and winds on the sphere to images and flow in pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from taskzoo.datamodules.flow.batch import Floats

EARTH_RADIUS = 6_378_137.0
#: `windflow` measures northward motion in east-west pixels too, which inflates it by 1 / cos(latitude).
CONVERSIONS = ("spherical", "windflow")
BINS = 500
PIECE = 2**14


class Grid(NamedTuple):
    """Evenly spaced points, from the first to the last of each axis: in degrees, or in a projection's metres."""

    height: int
    width: int
    south: float
    north: float
    west: float
    east: float
    is_projected: bool = False

    def scaled(self, factor: float | None) -> "Grid":
        """Return the same area with `factor` times as many points a side."""
        height, width = (max(2, int((factor or 1) * side)) for side in self[:2])
        return self._replace(height=height, width=width)

    def matches(self, other: "Grid") -> bool:
        return self[:2] == other[:2] and np.allclose(self[2:], other[2:], rtol=0, atol=1e-3)

    def __str__(self) -> str:
        rows, columns = ("y", "x") if self.is_projected else ("latitudes", "longitudes")
        area = f"{rows} {self.south:g}..{self.north:g}, {columns} {self.west:g}..{self.east:g}"
        return f"{self.width} x {self.height} points at {area}"


def wind_scale(grid: Grid, seconds: float, conversion: str = "spherical") -> Floats:
    """Return, as 2 x H x 1, the eastward and northward m/s of one pixel of flow in `seconds`.

    On a projected grid these are NaN, since no factor by row turns flow into winds there.
    """
    if grid.is_projected:
        return np.full((2, grid.height, 1), np.nan, np.float32)
    latitudes, row_step = np.linspace(
        np.radians(grid.south), np.radians(grid.north), grid.height, retstep=True
    )
    column_step = np.radians(grid.east - grid.west) / (grid.width - 1)
    across = 2 * EARTH_RADIUS * np.arcsin(np.cos(latitudes) * np.sin(column_step / 2))
    along = across if conversion == "windflow" else np.full_like(across, EARTH_RADIUS * row_step)
    return np.asarray(np.stack([across, along])[..., None] / seconds, np.float32)


def winds_to_flow(winds: Floats, scale: Floats) -> Floats:
    """Convert 2 x H x W winds to pixels. At a pole a pixel has no width, so the flow is unknown."""
    return np.asarray(winds / np.where(scale > 1e-9, scale, np.nan), np.float32)


def equalise(frames: Sequence[Floats] | Floats) -> Floats:
    """Map frames to 0..1 through their joint cumulative histogram. Missing values count as 0."""
    values = np.array(frames, np.float32, order="C")
    np.copyto(values, 0, where=~np.isfinite(values))
    low = float(values.min())
    high = float(values.max())
    bins = np.empty(values.size, np.int16)
    counts = np.zeros(BINS + 1, np.intp)
    # The work is done in pieces that fit the processor's cache. The first loop overwrites each value with its
    # place within its bin, and the second turns that into its share.
    pieces = [(values.ravel()[at : at + PIECE], bins[at : at + PIECE]) for at in range(0, values.size, PIECE)]
    for piece, its_bins in pieces:
        # The bins are equally wide, so scaling finds them. In float32 a value near an edge could cross it.
        position = (piece.astype(np.float64) - low) * (BINS / ((high - low) or 1))
        its_bins[:] = position
        piece[:] = position - its_bins
        counts += np.bincount(its_bins, minlength=BINS + 1)
    shares = (np.cumsum(counts) / values.size).astype(np.float32)
    shares[BINS - 1 :] = 1  # the maximum belongs to the last bin
    slopes = np.diff(shares, append=np.float32(1))
    for piece, its_bins in pieces:
        index = its_bins.astype(np.intp)
        piece *= slopes.take(index)
        piece += shares.take(index)
    return values


def equalise_known(frames: Sequence[Floats]) -> Floats:
    """Equalise only the values that there are, and make the rest 0. Much of a satellite's view may be space."""
    values = np.stack(frames)
    known = np.isfinite(values)
    images = np.zeros(values.shape, np.float32)
    if known.any():
        images[known] = equalise(values[known])
    return images


def regrid(field: Floats, grid: Grid) -> Floats:
    """Interpolate the last two axes linearly to `grid`'s size, keeping the corners. NaN spreads."""
    for axis, size in ((-2, grid.height), (-1, grid.width)):
        if field.shape[axis] != size:
            positions = np.linspace(0, field.shape[axis] - 1, size)
            before = (np.ceil(positions).astype(np.intp) - 1).clip(min=0)
            weight = (positions - before).astype(np.float32).reshape(size, *[1] * (-1 - axis))
            field = (1 - weight) * field.take(before, axis) + weight * field.take(before + 1, axis)
    return field
