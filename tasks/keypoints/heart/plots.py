"""Plots a cine's chambers over time with their beats, beside the frames that the first beat was measured in."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from taskzoo.datamodules.keypoints import media
from taskzoo.datamodules.keypoints.drawing import as_image
from taskzoo.datamodules.keypoints.notes import printable
from taskzoo.io.images import Pixels
from taskzoo.measures.cardiac import MM3_PER_ML
from taskzoo.measures.cines import Cine
from taskzoo.tasks.keypoints.findings import LONGEST_CAPTION
from taskzoo.tasks.keypoints.heart.chambers import NOTICE, Chamber
from taskzoo.tasks.keypoints.outputs.results import Result
from taskzoo.tasks.keypoints.plots import rendered

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: The name, marker and colour of a beat's two ends.
ENDS = (("end-diastole", "^", "#D55E00"), ("end-systole", "v", "#009E73"))
TITLES = ("EDV {:.3g} mL", "ESV {:.3g} mL", "EF {:.1f}%", "strain in this view {:.1f}%", "FS {:.1f}%")


def plot_beats(result: Result, cines: Mapping[str, Cine], chambers: Mapping[str, Chamber]) -> Pixels:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((13, 3 * len(cines) + 0.2), dpi=100, layout="constrained")
    rows = figure.subplots(len(cines), 3, squeeze=False, width_ratios=(3.2, 1, 1))
    for (name, cine), (over_time, *frames) in zip(cines.items(), rows, strict=True):
        beats, _, note = cine.rhythm
        figures = [
            title.format(each) for title, each in zip(TITLES, cine.mean, strict=True) if not math.isnan(each)
        ]
        summary = ", ".join([f"{len(beats)} beat(s)", *figures]) if beats else "no figures"
        title = f"{printable(name)[:LONGEST_CAPTION]}: {summary}\n{note}".strip()
        over_time.set_title(title, fontsize="medium", parse_math=False)
        _plot_sizes(over_time, result, cine, chambers[name])
        for end, panel in enumerate(frames):
            panel.set_axis_off()
            if beats:
                _show_frame(panel, result, beats[0][end], chambers[name], end)
    return rendered(figure, NOTICE)


def _plot_sizes(panel: "Axes", result: Result, cine: Cine, chamber: Chamber) -> None:
    times, unit = result.times()
    if chamber.contour:
        sizes = np.array([each.volume_ml for each in cine.sizes]) * (1 if cine.in_mm else MM3_PER_ML)
        label = "volume (mL)" if cine.in_mm else "volume (px³)"
    else:
        sizes = np.array([each.diameter_mm for each in cine.sizes])
        label = "diameter (mm)" if cine.in_mm else "diameter (px)"
    panel.plot(times, sizes, ".-", linewidth=0.8, markersize=3)
    panel.set(xlabel=unit, ylabel=label)
    if (missing := times[np.isnan(sizes)]).size:
        at_the_foot = panel.get_xaxis_transform()
        panel.plot(missing, 0 * missing + 0.03, "x", color="grey", transform=at_the_foot, label="not found")
    for ed, es in cine.rhythm.beats:
        panel.axvspan(times[ed], times[es], color="0.92", zorder=0)
    for places, (name, marker, colour) in zip(np.array(cine.rhythm.beats).T, ENDS, strict=False):
        panel.plot(times[places], sizes[places], marker, color=colour, label=name)
    if missing.size or cine.rhythm.beats:
        panel.margins(y=0.25)
        panel.legend(fontsize="small", ncols=3, loc="upper right", frameon=False)


def _show_frame(panel: "Axes", result: Result, place: int, chamber: Chamber, end: int) -> None:
    name, _, colour = ENDS[end]
    height, width = result.medium.size
    picture = as_image(media.read(result.file, result.frames[place], normalise="auto"))
    panel.imshow(picture, extent=(0, width, height, 0))
    findings = result.findings(place)
    if chamber.contour:
        contour = findings.shapes[chamber.contour].points
        panel.plot(*np.vstack([contour, contour[:1]]).T, color=colour, linewidth=1.2)
    if chamber.diameter and (length := findings.lengths[chamber.diameter]).value is not None:
        panel.plot(*length.ends.T, color="white", linewidth=0.8)
    panel.set_title(f"{name}, frame {result.frames[place]}", fontsize="medium")
