"""Time series of NetCDF frames: putting them in order, and turning them into samples."""

import logging
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from taskzoo.datamodules.flow.batch import Floats, FlowItem, Pair
from taskzoo.datamodules.flow.frame_sequences import lone_frame
from taskzoo.datamodules.flow.netcdf import WINDS, Frame, probe_frames, read_fields
from taskzoo.datamodules.flow.winds import Grid, equalise, regrid, wind_scale, winds_to_flow
from taskzoo.errors import DataError, Report
from taskzoo.io.cache import cached_array

log = logging.getLogger(__name__)

#: A step this many times the usual one is a gap.
GAP_FACTOR = 1.5


@dataclass(frozen=True, slots=True)
class Window(FlowItem):
    """Consecutive frames of one series."""

    frames: tuple[Frame, ...]


def find_windows(
    series: Mapping[str, Sequence[tuple[str, Path]]], variables: Sequence[str], length: int, report: Report
) -> list[Window]:
    """List every `length` consecutive frames of each series of named files, leaving out gaps in time."""
    ordered = {}
    for source, named in series.items():
        frames = _probe_all([file for _, file in named], variables, report)
        if len(frames) == len(named) == 1:
            report(lone_frame(frames[0].file))
        # Frames are sorted by time, because the stamps in G5NR's file names wrap every 49.7 days.
        ordered[source] = sorted(frames, key=lambda frame: frame.seconds)
    steps = [b.seconds - a.seconds for frames in ordered.values() for a, b in pairwise(frames)]
    usual = statistics.median_low([step for step in steps if step > 0] or [0])
    windows = []
    gaps = []
    for source, frames in ordered.items():
        names = {file: name for name, file in series[source]}
        several_steps = {frame.file for frame in frames if frame.step}
        run = frames[:1]
        for before, frame in pairwise(frames):
            if problem := _mismatch(before, frame):
                report(problem)
                run = []
            elif frame.seconds - before.seconds > GAP_FACTOR * usual:
                gaps.append(before.file)
                run = []
            run = [*run, frame][-length:]
            if len(run) == length:
                start = run[0]
                files = tuple(dict.fromkeys(each.file for each in run))
                name = names[start.file] + (f"_{start.step:04}" if start.file in several_steps else "")
                windows.append(Window(name, source, files, "g5nr", tuple(run)))
    if gaps:
        message = "%d gap(s) in time, the first after %s. Frames are %g minutes apart; no pair spans a gap."
        log.warning(message, len(gaps), gaps[0], usual / 60)
    return windows


def _mismatch(before: Frame, frame: Frame) -> DataError | None:
    if not frame.grid.matches(before.grid):
        cause = f"has {frame.grid}, but {before.file.name} has {before.grid}"
    elif frame.seconds == before.seconds:
        cause = f"has the same time as {before.file.name}"
    else:
        return None
    return DataError(f"{frame.file} {cause}. Keep one place and level in each folder.")


def _probe_all(files: Sequence[Path], variables: Sequence[str], report: Report) -> list[Frame]:
    """List the frames of `files`. Opening each takes milliseconds, so the list is cached if none is bad."""

    def table() -> Any:
        probed = [(index, probe_frames(file, variables)) for index, file in enumerate(files)]
        return np.array([[index, f.step, f.seconds, *f.grid] for index, frames in probed for f in frames])

    frames = []
    try:
        rows = cached_array(files, f"flow-frames-1 {variables}", table).tolist()
    except DataError:
        for file in files:
            try:
                frames += probe_frames(file, variables)
            except DataError as problem:
                report(problem)
        return frames
    for index, step, seconds, height, width, *ends in rows:
        frames.append(Frame(files[int(index)], int(step), seconds, Grid(int(height), int(width), *ends)))
    return frames


@dataclass(frozen=True)
class WindReader:
    """Turns windows into images and flow."""

    variable: str
    scale_input: float | None
    conversion: str

    def grid(self, window: Window) -> Grid:
        return window.frames[0].grid.scaled(self.scale_input)

    def wind_scale(self, window: Window, start: int = 0) -> Floats:
        seconds = window.frames[start + 1].seconds - window.frames[start].seconds
        return wind_scale(self.grid(window), seconds, self.conversion)

    def pair(self, window: Window, start: int = 0) -> Pair:
        """Return the frames from `start` on, and the wind at the first, as views of a cached array."""
        tag = f"flow-window-1 {self} {[frame.step for frame in window.frames]}"
        planes = cached_array(window.files, tag, partial(self._planes, window))
        flow = planes[len(window.frames) + 2 * start :][:2]
        return Pair(planes[start, :, :, None], planes[start + 1, :, :, None], flow.transpose(1, 2, 0))

    def unlabelled(self, window: Window) -> tuple[Floats, Any]:
        """Return the images, and where on the files' grid any of them is missing."""
        fields = [read_fields(frame, [self.variable])[0] for frame in window.frames]
        missing = np.any([np.isnan(field) for field in fields], 0)
        return equalise([regrid(field, self.grid(window)) for field in fields]), missing

    def _planes(self, window: Window) -> Floats:
        """Stack the images and then the flow from each frame but the last."""
        grid = self.grid(window)
        fields = []
        flows = []
        for start, frame in enumerate(window.frames[:-1]):
            field, *winds = read_fields(frame, [self.variable, *WINDS])
            fields.append(field)
            flows += list(winds_to_flow(regrid(np.stack(winds), grid), self.wind_scale(window, start)))
        fields += read_fields(window.frames[-1], [self.variable])
        return np.stack([*equalise([regrid(field, grid) for field in fields]), *flows])
