"""Maps with arrows: of winds, and of PIV's vectors."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from taskzoo.datamodules.flow.batch import Floats
from taskzoo.datamodules.flow.winds import Grid
from taskzoo.io.images import write_pixels
from taskzoo.measures.vectors import Scale, VectorField, vorticity

#: How many arrows go along a picture's longer side.
ARROWS = 32
#: The most cells of colour along that side.
CELLS = 1200
#: The colours of PIV end at this percentile, so that a few wild vectors do not wash them out.
COLOUR_PERCENTILE = 99.5
_MATPLOTLIB_LOCK = threading.Lock()  # it is not thread-safe


def draw_winds(path: Path, winds: Floats, grid: Grid, title: str = "") -> None:
    """Save a map of 2 x H x W winds: arrows over their speed, and grey where they are NaN."""
    x = np.linspace(grid.west, grid.east, grid.width)
    y = np.linspace(grid.south, grid.north, grid.height)
    labels = ("projected x", "projected y") if grid.is_projected else ("degrees east", "degrees north")
    with _figure(path, 9, 1 + 7 * min(1.0, max(0.25, grid.height / grid.width))) as figure:
        axes = figure.subplots()
        axes.set(xlabel=labels[0], ylabel=labels[1], title=title)
        _colours(
            axes, x, y, np.hypot(*winds), "wind speed (m/s)", cmap=_speed_colours(), vmin=0, aspect="auto"
        )
        _arrows(axes, x, y, winds)


def draw_vectors(path: Path, field: VectorField, scale: Scale) -> None:
    """Save arrows over the speed, beside the vorticity. The mask is grey, and flagged vectors are red."""
    x, y = field.x, field.y[::-1]
    velocity = field.valid[:, ::-1]
    speed, spin = np.hypot(*velocity), vorticity(field)[::-1]
    most_speed, most_spin = (_upper(np.abs(each)) for each in (speed, spin))
    shape = min(2.0, max(0.25, len(y) / len(x)))
    is_wide = shape < 0.7
    unit = scale.length_unit
    with _figure(path, *((9, 1 + 14 * shape) if is_wide else (13, 0.7 + 4.6 * shape))) as figure:
        moving, turning = figure.subplots(*((2, 1) if is_wide else (1, 2)))
        label = f"speed ({unit}/{scale.time_unit})"
        _colours(moving, x, y, speed, label, cmap=_speed_colours(), vmin=0, vmax=most_speed)
        _arrows(moving, x, y, velocity)
        label = f"vorticity, anticlockwise (1/{scale.time_unit})"
        _colours(turning, x, y, spin, label, cmap="PuOr_r", vmin=-most_spin, vmax=most_spin)
        rows, columns = field.flags.nonzero()
        moving.plot(field.x[columns], field.y[rows], ".", color="red", markersize=3)
        for axes in (moving, turning):
            axes.set(xlabel=f"x ({unit})", ylabel=f"y ({unit})")


def _speed_colours() -> Any:
    """Leave out the dark end, on which arrows would not show."""
    from matplotlib import colormaps, colors

    return colors.ListedColormap(colormaps["YlGnBu"](np.linspace(0, 0.6, 128)))


def _upper(values: Any) -> float:
    known = values[np.isfinite(values)]
    return (float(np.percentile(known, COLOUR_PERCENTILE)) if known.size else 0) or 1


@contextmanager
def _figure(path: Path, width: float, height: float) -> Iterator[Any]:
    with _MATPLOTLIB_LOCK:
        from matplotlib.backends.backend_agg import FigureCanvasAgg  # slow to import, and only needed here
        from matplotlib.figure import Figure

        canvas: Any = FigureCanvasAgg(Figure(figsize=(width, height), dpi=110, layout="constrained"))
        yield canvas.figure
        canvas.draw()
    write_pixels(path, np.asarray(canvas.buffer_rgba())[..., :3])


def _colours(axes: Any, x: Any, y: Any, values: Any, label: str, **style: Any) -> None:
    """`x` and `y` ascend, and are the centres of the cells."""
    cell = math.ceil(max(values.shape) / CELLS)
    halves = [(each[1] - each[0]) / 2 if len(each) > 1 else each[0] for each in (x, y)]
    extent = (x[0] - halves[0], x[-1] + halves[0], y[0] - halves[1], y[-1] + halves[1])
    axes.set_facecolor("0.6")
    image = axes.imshow(
        values[::cell, ::cell], origin="lower", extent=extent, interpolation="nearest", **style
    )
    axes.figure.colorbar(image, label=label)


def _arrows(axes: Any, x: Any, y: Any, velocity: Any) -> None:
    step = math.ceil(max(len(x), len(y)) / ARROWS)
    rows, columns = (slice(min(step, len(each)) // 2, None, step) for each in (y, x))
    shown = velocity[:, rows, columns]
    scale = _upper(np.hypot(*shown)) * shown.shape[2]  # the longest arrows reach the next
    style = {"pivot": "middle", "color": "black", "width": 0.0035}
    axes.quiver(x[columns], y[rows], *np.ma.masked_invalid(shown), scale=scale, **style)
