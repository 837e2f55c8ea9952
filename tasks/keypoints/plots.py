"""Plots of measures: over a video's time, and against their labels."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from taskzoo.datamodules.keypoints.drawing import animal_colour
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.datamodules.keypoints.notes import printable
from taskzoo.io.images import Pixels
from taskzoo.metrics.keypoints import UNITS, Pairs
from taskzoo.tasks.keypoints.findings import LONGEST_CAPTION, Findings

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: 95% of normally distributed differences lie within this many standard deviations of their mean.
AGREEMENT = 1.96


def lengths_over_time(
    rows: Iterable[Findings], times: Array, unit_of_time: str, names: Sequence[str], runs: Sequence[Any]
) -> Pixels:
    """Return a panel for each length, with a line through each of the `runs` of rows.

    It has a gap where an end was not found, or lay where no mm hold.
    """
    values = {unit: np.full((len(names), len(times)), np.nan) for unit in UNITS}
    individuals = []
    for frame, findings in enumerate(rows):
        individuals.append(findings.individual)
        for number, length in enumerate(findings.lengths.values()):
            values[length.unit][number, frame] = math.nan if length.value is None else length.value
    figure, panels = _panels(names, columns=1, size=(10, 2.4))
    for panel, in_mm, in_px in zip(panels, values["mm"], values["px"], strict=True):
        unit, row = ("mm", in_mm) if np.isfinite(in_mm).any() else ("px", in_px)
        for run in runs:
            animal = individuals[run[0]]
            colour = "C0" if animal is None else np.divide(animal_colour(animal), 255)
            panel.plot(times[run], row[run], ".-", color=colour, linewidth=0.8, markersize=1.5)
        panel.set(xlabel=unit_of_time, ylabel=unit)
    return rendered(figure)


def bland_altman(measured: Pairs, footer: str = "") -> Pixels | None:
    """Return a panel for each measure and unit, if there are any."""
    if not measured:
        return None
    figure, panels = _panels([name for name, _ in measured], columns=min(3, len(measured)), size=(4.8, 3.8))
    for panel, ((_, unit), (predicted, difference)) in zip(panels, measured.items(), strict=True):
        panel.scatter(predicted - difference / 2, difference, s=12, alpha=0.7)
        bias = difference.mean()
        panel.axhline(bias, color="black", label=f"bias {bias:.3g}")
        if len(difference) > 1:
            reach = AGREEMENT * difference.std(ddof=1)
            label = f"95% limits {bias - reach:.3g} to {bias + reach:.3g}"
            panel.axhline(bias - reach, color="grey", linestyle="--", label=label)
            panel.axhline(bias + reach, color="grey", linestyle="--")
        panel.set(xlabel=f"mean of prediction and label ({unit})", ylabel=f"prediction - label ({unit})")
        panel.margins(y=0.3)
        panel.legend(title=f"{len(difference):,} samples", fontsize="small", title_fontsize="small")
    return rendered(figure, footer)


def _panels(titles: Sequence[str], columns: int, size: tuple[float, float]) -> tuple["Figure", list["Axes"]]:
    from matplotlib.figure import Figure  # slow to import

    rows = math.ceil(len(titles) / columns)
    figure = Figure((size[0] * columns, size[1] * rows), dpi=100, layout="constrained")
    panels = [figure.add_subplot(rows, columns, number + 1) for number in range(len(titles))]
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(printable(title)[:LONGEST_CAPTION], parse_math=False)
    return figure, panels


def rendered(figure: "Figure", footer: str = "") -> Pixels:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    if footer:
        figure.supxlabel(footer, fontsize="small", color="dimgrey")
    canvas: Any = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
