"""Time series of NetCDF frames: putting them in order, and turning them into samples."""

import json
import logging
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taskzoo.datamodules.flow.batch import Floats, FlowItem, Named, Pair
from taskzoo.datamodules.flow.frame_sequences import GAP_FACTOR, lone_frame
from taskzoo.datamodules.flow.netcdf.cf import WINDS
from taskzoo.datamodules.flow.netcdf.frames import Frame, Traits, has_winds, probe_frames, read_fields
from taskzoo.datamodules.flow.winds import Grid, equalise, equalise_known, regrid, wind_scale, winds_to_flow
from taskzoo.errors import DataError, Report
from taskzoo.io.cache import cached_array

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Window(FlowItem):
    """Consecutive frames of one series."""

    frames: tuple[Frame, ...]

    def seconds(self, start: int = 0) -> float:
        """Return the time from the frame `start` to the next."""
        return self.frames[start + 1].seconds - self.frames[start].seconds


class Selection(NamedTuple):
    """What every file must have: a tracer, then any winds, and the level to read them at. See `probe_frames`."""

    variables: tuple[str, ...]
    level: float | None
    strict: bool


def find_windows(
    series: Mapping[str, Sequence[Named]],
    selection: Selection,
    length: int,
    report: Report,
    overlap: bool = True,
) -> list[Window]:
    """List every `length` consecutive frames of each series of named files, leaving out gaps in time.

    Without `overlap`, each frame is in only one window.
    """
    ordered = {}
    for source, named in series.items():
        frames = _probe_all([file for _, file in named], selection, report)
        if len(frames) == len(named) == 1:
            report(lone_frame(frames[0].file))
        # Frames are sorted by time, because the stamps in G5NR's file names wrap every 49.7 days.
        ordered[source] = sorted(frames, key=lambda frame: frame.seconds)
    overall = _usual_step(ordered.values())
    windows = []
    gaps = []
    for source, frames in ordered.items():
        names = {file: name for name, file in series[source]}
        # Each series has its own pace: a satellite scans one sector every minute, and another every five.
        usual = _usual_step([frames]) if selection.strict else overall
        several_steps = {frame.file for frame in frames if frame.step}
        run = frames[:1]
        for before, frame in pairwise(frames):
            if problem := _mismatch(before, frame):
                report(problem)
                run = []
            elif frame.seconds - before.seconds > GAP_FACTOR * usual:
                gaps.append((before.file, usual / 60))
                run = []
            run = [*run, frame][-length:]
            if len(run) == length:
                start = run[0]
                files = tuple(dict.fromkeys(each.file for each in run))
                name = names[start.file] + (f"_{start.step:04}" if start.file in several_steps else "")
                windows.append(Window(name, source, files, "g5nr", tuple(run)))
                run = run if overlap else []
    if gaps:
        message = "%d gap(s) in time, the first after %s. Frames are %g minutes apart; no pair spans a gap."
        log.warning(message, len(gaps), *gaps[0])
    return windows


def _usual_step(series: Iterable[Sequence[Frame]]) -> float:
    steps = [b.seconds - a.seconds for frames in series for a, b in pairwise(frames)]
    return statistics.median_low([step for step in steps if step > 0] or [0])


def _mismatch(before: Frame, frame: Frame) -> DataError | None:
    traits = zip(Traits._fields, frame.traits, before.traits, strict=True)
    if differing := [(name, ours, theirs) for name, ours, theirs in traits if "" != ours != theirs != ""]:
        name, ours, theirs = differing[0]
        cause = f"has the {name} {ours}, but {before.file.name} has {theirs}"
    elif not frame.grid.matches(before.grid):
        cause = f"has {frame.grid}, but {before.file.name} has {before.grid}"
    elif frame.seconds == before.seconds:
        cause = f"has the same time as {before.file.name}"
    else:
        return None
    return DataError(f"{frame.file} {cause}. Keep one place, level and source in each folder.")


def _probe_all(files: Sequence[Path], selection: Selection, report: Report) -> list[Frame]:
    """List the frames of `files`. Opening each takes milliseconds, so the list is cached if none is bad."""

    def table() -> Any:
        probed = [(index, probe_frames(file, *selection)) for index, file in enumerate(files)]
        rows = [[index, *frame[1:]] for index, frames in probed for frame in frames]
        return np.frombuffer(json.dumps(rows).encode(), np.uint8)

    frames = []
    try:
        rows = json.loads(cached_array(files, f"flow-frames-4 {selection}", table).tobytes())
    except DataError:
        for file in files:
            try:
                frames += probe_frames(file, *selection)
            except DataError as problem:
                report(problem)
        return frames
    return [
        Frame(files[index], step, seconds, Grid(*grid), Traits(*traits), *rest)
        for index, step, seconds, grid, traits, *rest in rows
    ]


@dataclass(frozen=True)
class WindReader:
    """Turns windows into images and flow. The fields are the arguments of `FlowData`."""

    variable: str
    scale_input: float | None
    conversion: str
    level: float | tuple[float, ...] | None = None
    wind_variables: tuple[str, ...] | None = None
    needs_truth: bool = True
    strict: bool = True  # as in `probe_frames`

    @property
    def _required_winds(self) -> tuple[str, ...]:
        """Winds that the user has named must be there, even for a loss that does without."""
        return self.wind_variables or (WINDS if self.needs_truth else ())

    def windows(
        self,
        series: Mapping[str, Sequence[Named]],
        length: int,
        report: Report,
        overlap: bool,
        predicting: bool = False,
    ) -> list[Window]:
        """As `find_windows`. Each of a list of levels is a series of its own, and ends its windows' names."""
        variables = (self.variable, *(() if predicting else self._required_winds))

        def at(level: float | None) -> list[Window]:
            return find_windows(series, Selection(variables, level, self.strict), length, report, overlap)

        if not isinstance(self.level, tuple):
            return at(self.level)
        windows = []
        for level in self.level:
            end = f"_level{level:g}"
            for each in at(level):
                if each.frames[0].traits.level:
                    windows.append(replace(each, name=each.name + end, source=each.source + end))
                else:
                    report(
                        DataError(f"{each.files[0]}: {self.variable} has no levels. Leave data.level out.")
                    )
        return windows

    def grid(self, window: Window) -> Grid:
        return window.frames[0].grid.scaled(self.scale_input)

    def wind_scale(self, window: Window, start: int = 0) -> Floats:
        return wind_scale(self.grid(window), window.seconds(start), self.conversion)

    def pair(self, window: Window, start: int = 0) -> Pair:
        """Return the frames from `start` on, and the wind at the first, as views of a cached array."""
        planes = self._cached(window, "samples", self._planes)
        flow = planes[len(window.frames) + 2 * start :][:2]
        return Pair(planes[start, :, :, None], planes[start + 1, :, :, None], flow.transpose(1, 2, 0))

    def observed(self, window: Window, start: int = 0) -> Any:
        """Return where both frames from `start` on have a value."""
        return self._cached(window, "values", self._has_values)[start : start + 2].all(0)

    def unlabelled(self, window: Window) -> tuple[Floats, Any]:
        """Return the images, and where on the files' grid any of them is missing."""
        fields = [self._tracer(frame) for frame in window.frames]
        return self._images(window, fields), np.any([np.isnan(field) for field in fields], 0)

    def _cached(self, window: Window, kind: str, compute: Callable[[Window], Any]) -> Any:
        tag = f"flow-{kind}-2 {self} {[(frame.step, frame.level) for frame in window.frames]}"
        return cached_array(window.files, tag, partial(compute, window))

    def _tracer(self, frame: Frame) -> Floats:
        return read_fields(frame, [self.variable], frame.level, self.strict)[0]

    def _has_values(self, window: Window) -> Any:
        return np.isfinite([regrid(self._tracer(frame), self.grid(window)) for frame in window.frames])

    def _images(self, window: Window, fields: Sequence[Floats]) -> Floats:
        grid = self.grid(window)
        regridded = [regrid(field, grid) for field in fields]
        return equalise_known(regridded) if grid.is_projected else equalise(regridded)

    def _planes(self, window: Window) -> Floats:
        """Stack the images and then the flow from each frame but the last, which is NaN without winds."""
        grid = self.grid(window)
        fields = []
        flows = []
        for start, frame in enumerate(window.frames[:-1]):
            names = [self.variable, *self._wind_names(frame)]
            field, *winds = read_fields(frame, names, frame.level, self.strict)
            fields.append(field)
            stacked = np.stack(winds) if winds else np.full((2, *field.shape), np.nan, np.float32)
            flows += list(winds_to_flow(regrid(stacked, grid), self.wind_scale(window, start)))
        fields.append(self._tracer(window.frames[-1]))
        return np.stack([*self._images(window, fields), *flows])

    def _wind_names(self, frame: Frame) -> tuple[str, ...]:
        if self._required_winds:
            return self._required_winds
        return WINDS if not frame.grid.is_projected and has_winds(frame.file) else ()
