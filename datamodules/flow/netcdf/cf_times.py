"""When a NetCDF field holds. For a forecast that is its valid time, and not the time at which it began."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taskzoo.datamodules.flow.netcdf import cf, units
from taskzoo.errors import DataError
from taskzoo.io.kinds import some
from taskzoo.io.limits import check_pixels

EPOCH = "seconds since 1970-01-01 00:00:00"
#: Each is a variable's name or its standard name.
VALID = ("valid_time", "time")
REFERENCE = ("forecast_reference_time", "reftime")
PERIOD = ("forecast_period", "step", "lead_time", "leadtime", "prediction_timedelta")
#: Calendars whose days are the same since 1582. Leap seconds are not counted.
CALENDARS = {
    "gregorian": "standard",
    "proleptic_gregorian": "standard",
    "utc": "standard",
    "365_day": "noleap",
    "366_day": "all_leap",
}


class Clock(NamedTuple):
    """The variable that holds a field's times, and any forecast period that is still to be added to them."""

    time: Any
    period: Any = None

    @property
    def sizes(self) -> dict[str, int]:
        """The dimensions that the field's time steps run through."""
        parts = [part for part in self if part is not None]
        return {name: size for part in parts for name, size in zip(part.dimensions, part.shape, strict=True)}

    @property
    def calendar(self) -> str:
        name = str(getattr(self.time, "calendar", "standard")).lower()
        return CALENDARS.get(name, name)

    def index_of(self, steps: Any) -> dict[str, Any]:
        """Return where one time step, or an array of them, lies along each dimension."""
        sizes = self.sizes
        return dict(zip(sizes, np.unravel_index(steps, tuple(sizes.values())), strict=True)) if sizes else {}

    def seconds(self, path: Path, library: Any) -> Any:
        """Return each step's seconds since `EPOCH`."""
        count = math.prod(self.sizes.values())
        check_pixels(path, 1, count)
        index = self.index_of(np.arange(count)) if count else {}
        parts = [values_at(part, index, count) for part in self if part is not None and count]
        if not count or not np.isfinite(parts).all():
            raise DataError(f"{path}: its time is empty or missing, so the frame cannot be put in order.")
        stated = str(getattr(self.time, "units", ""))
        # Units may count from the year 1, where the two Gregorian calendars are days apart.
        is_proleptic = "proleptic" in str(getattr(self.time, "calendar", "")).lower()
        calendar = "proleptic_gregorian" if is_proleptic else self.calendar
        try:
            seconds = np.array(
                library.date2num(library.num2date(parts[0], stated, calendar), EPOCH, calendar)
            )
        except (ValueError, OverflowError) as error:
            raise DataError(
                f"{path}: its time in '{stated}' cannot be read ({error}). Use CF units, as in '{EPOCH}'."
            ) from error
        if self.period is None:
            return seconds.astype(np.float64)
        if (unit := units.size_in(units.SECONDS, self.period)) is None:
            raise DataError(
                f"{path}: {self.period.name} is not in hours or another unit of time, so the forecast's valid time "
                "is unknown. Give it units."
            )
        return seconds + unit * parts[1]


def values_at(variable: Any, index: Mapping[str, Any], count: int) -> Any:
    """Return a coordinate at each of `count` time steps, whose places along its dimensions are in `index`."""
    return np.broadcast_to(cf.numbers(variable)[tuple(index[name] for name in variable.dimensions)], count)


def clock_of(path: Path, dataset: Any, field: Any, strict: bool = True) -> Clock:
    """Find a field's times. Unless `strict`, they are whichever variable is called `time`."""
    if not strict and len(named := cf.candidates(dataset, VALID[::-1])) == 1:
        return Clock(named[0])
    own = {each.name for each in cf.coordinates_of(dataset, field)}

    def fits(variable: Any) -> bool:
        return variable.size == 1 or set(variable.dimensions) <= set(field.dimensions)

    def unlikeliness(time: Any) -> tuple[bool, ...]:
        name = time.name.lower()
        return (
            not fits(time),
            _is(time, REFERENCE),
            not set(time.dimensions) <= set(field.dimensions),
            not _is(time, VALID),
            name != "valid_time",
            name != "time",
            not hasattr(time, "axis"),  # satellites' files call several things a time
        )

    times = [
        each
        for each in dataset.variables.values()
        if _is(each, (*VALID, *REFERENCE)) or (each.name in own and "since" in units.plain(each))
    ]
    if not times:
        return Clock(cf.find(path, dataset, VALID[::-1]))
    best = min(map(unlikeliness, times))
    time, *others = (each for each in times if unlikeliness(each) == best)
    if others:
        names = some([each.name for each in (time, *others)])
        raise DataError(f"{path} has several variables that may be time: {names}. Call one valid_time.")
    periods = [each for each in dataset.variables.values() if _is(each, PERIOD) and fits(each)]
    if not periods:
        return Clock(time)
    # A time that is not marked cannot be the valid one if it stands still while the period runs.
    stands_still = not set(periods[0].dimensions) <= set(time.dimensions)
    is_marked = time.name == "valid_time" or cf.standard_name(time) == "time"
    is_duration = units.size_in(units.SECONDS, periods[0]) is not None
    is_start = _is(time, REFERENCE) or (stands_still and is_duration and not is_marked)
    return Clock(time, periods[0] if is_start else None)


def _is(variable: Any, names: tuple[str, ...]) -> bool:
    return variable.name.lower() in names or cf.standard_name(variable) in names
