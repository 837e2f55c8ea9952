"""From flow in pixels to the vectors of particle image velocimetry.

Flow is 2 x H x W: along columns, then along rows, so its y points down. A `VectorField` has y up, from the frame's
lower left corner, so that positive vorticity turns anticlockwise in the picture. Its rows still run from the top.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from taskzoo.measures.matching import local_correlation

Values = NDArray[np.float64]
Marks = NDArray[np.bool_]

METRES_PER_MM = 1e-3
#: The side, in pixels, of the square in which frames must match. In a smaller one, particles would match by chance.
MATCH_WINDOW = 31


class Scale(NamedTuple):
    """Lengths stay in pixels without a spacing, and times in frames without an interval."""

    pixel_spacing: float | Sequence[float] | None = None  # in mm: one value, or x and y
    frame_interval: float | None = None  # in s
    frames_apart: int = 1  # how many intervals lie between the frames of a pair

    @property
    def is_stated(self) -> bool:
        return self.pixel_spacing is not None or self.frame_interval is not None

    @property
    def length_unit(self) -> str:
        return "pixel" if self.pixel_spacing is None else "m"

    @property
    def time_unit(self) -> str:
        return "frame" if self.frame_interval is None else "s"

    @property
    def pixel(self) -> Values:
        """A pixel's width and height, in `length_unit`."""
        return np.ones(2) * (
            1 if self.pixel_spacing is None else np.multiply(self.pixel_spacing, METRES_PER_MM)
        )

    @property
    def duration(self) -> float:
        """The time between the frames of a pair, in `time_unit`."""
        return self.frames_apart * (self.frame_interval or 1)


class VectorField(NamedTuple):
    """Velocities on an h x w grid, in the units of a `Scale`."""

    x: Values  # w
    y: Values  # h, descending
    u: Values  # to the right; NaN where masked
    v: Values  # upwards
    flags: Marks  # outliers and poor matches, which keep their values, and vectors that have none
    mask: Marks

    @property
    def valid(self) -> Values:
        """u and v as 2 x h x w, with NaN where they are flagged or masked."""
        return np.where(self.flags | self.mask, np.nan, [self.u, self.v])


class MeanField(NamedTuple):
    field: VectorField  # flagged where no vector was valid, and masked where all were masked
    deviation: Values  # 2 x h x w: the standard deviations of u and v
    valid_pairs: NDArray[np.int_]  # h x w


def vector_field(
    flow: ArrayLike,
    scale: Scale | None = None,
    step: int = 8,
    mask: ArrayLike | None = None,
    threshold: float | None = 2.0,
    frames: Sequence[ArrayLike] | None = None,
    min_correlation: float = 0.25,
) -> VectorField:
    """Return the mean flow of each square of `step` pixels, as the velocity at its centre.

    A square is masked if any of its pixels is true in the H x W `mask`. `threshold` is that of `median_test`.
    That passes wrong vectors which agree with each other. So given both H x W `frames`, a vector is also flagged
    where the flow does not lead from the pattern of one to that of the other.
    """
    flow = np.asarray(flow)
    scale = scale or Scale()
    height, width = flow.shape[1:]
    step = min(step, height, width)
    rows, columns = height // step, width // step

    def thinned(dense: ArrayLike) -> Values:
        whole = np.asarray(dense)[..., : rows * step, : columns * step]
        return np.asarray(whole.reshape(-1, rows, step, columns, step).mean((2, 4), np.float64))

    masked = np.zeros((rows, columns), bool) if mask is None else thinned(mask)[0] > 0
    cells = thinned(flow)
    is_known = np.isfinite(cells).all(0)
    right, down = np.where(is_known & ~masked, cells, np.nan)
    flags = ~is_known if threshold is None else ~is_known | median_test(right, down, threshold)
    if frames is not None:
        first, second = (np.where(False if mask is None else mask, np.nan, each) for each in frames)
        flags |= ~(thinned(local_correlation(first, second, flow, MATCH_WINDOW))[0] >= min_correlation)
    across, along = scale.pixel
    x = step * (np.arange(columns) + 0.5) * across
    y = (height - step * (np.arange(rows) + 0.5)) * along
    u = right * across / scale.duration
    v = -down * along / scale.duration
    return VectorField(x, y, u, v, flags & ~masked, masked)


def median_test(u: ArrayLike, v: ArrayLike, threshold: float = 2.0, noise: float = 0.1) -> Marks:
    """Find outliers by the normalised median test (Westerweel and Scarano 2005).

    `u` and `v` are h x w displacements in pixels, as is `noise`. NaN marks a vector that is neither tested nor used.
    """
    residuals = []
    for values in np.asarray([u, v], np.float64):
        neighbours = _neighbours(values)
        median = _median(neighbours)
        residuals.append((values - median) / (_median(np.abs(neighbours - median)) + noise))
    return np.asarray(np.hypot(*residuals) > threshold)


def _neighbours(values: Values) -> Values:
    """Return 8 x h x w. The field is continued past its edge and into a mask, where shear would look like outliers."""
    padded = np.pad(values, 1, "reflect", reflect_type="odd")
    around = np.lib.stride_tricks.sliding_window_view(padded, values.shape).reshape(9, *values.shape)
    around = np.where(np.isnan(around), 2 * values - around[::-1], around)
    return np.delete(around, 4, axis=0)


def _median(stack: Values) -> Values:
    """`np.nanmedian` along the first axis, which is slow on many short columns and warns of empty ones."""
    ordered = np.sort(stack, axis=0)
    count = np.isfinite(ordered).sum(0)
    return np.asarray(np.take_along_axis(ordered, np.stack([(count - 1) // 2, count // 2]), 0).mean(0))


def vorticity(field: VectorField) -> Values:
    """Return dv/dx - du/dy of the valid vectors: by central differences, or from the one side that has a vector."""
    u, v = field.valid
    return _slope(v, field.x) - _slope(u.T, field.y).T


def _slope(values: Values, positions: Values) -> Values:
    steps = np.pad(np.diff(values) / np.diff(positions), ((0, 0), (1, 1)), constant_values=np.nan)
    return _median(np.stack([steps[:, :-1], steps[:, 1:]]))  # of two, that is their mean


def mean_field(fields: Iterable[VectorField]) -> MeanField:
    """Average the valid vectors of one or more fields on the same grid, holding only one at a time."""
    fields = iter(fields)
    field = next(fields)
    mask = field.mask
    count = np.isfinite(field.valid[0]).astype(int)
    mean = np.nan_to_num(field.valid)
    squares = np.zeros_like(mean)
    for each in fields:  # Welford's sums, which keep small fluctuations of a fast flow
        change = each.valid - mean
        count += np.isfinite(change[0])
        change = np.nan_to_num(change)
        share = 1 / count.clip(min=1)
        mean += share * change
        squares += (1 - share) * change**2
        mask = mask & each.mask
    u, v = np.where(count > 0, mean, np.nan)
    deviation = np.sqrt(squares / np.where(count > 1, count - 1, np.nan))
    return MeanField(VectorField(field.x, field.y, u, v, (count == 0) & ~mask, mask), deviation, count)
