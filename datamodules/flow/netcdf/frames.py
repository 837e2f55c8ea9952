"""Reads fields on an even grid: of latitudes and longitudes, or of a projection.

In memory both coordinates always ascend, so rows run south to north; files keep their own order.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taskzoo.datamodules.flow.batch import Floats
from taskzoo.datamodules.flow.netcdf import abi, cf, cf_levels, units
from taskzoo.datamodules.flow.netcdf.cf_times import clock_of
from taskzoo.datamodules.flow.netcdf.files import netcdf4, opened
from taskzoo.datamodules.flow.netcdf.projections import in_metres, unit_of
from taskzoo.datamodules.flow.winds import Grid
from taskzoo.errors import DataError
from taskzoo.io.limits import check_pixels

#: How far a coordinate may lie from an even grid, as a share of its step.
GRID_TOLERANCE = 0.25


class Traits(NamedTuple):
    """What the frames of a series share besides their grid. Each is empty if the file does not say."""

    level: str = ""
    units: str = ""
    calendar: str = ""
    projection: str = ""


class Frame(NamedTuple):
    """One time step of a file."""

    file: Path
    step: int
    seconds: float  # since EPOCH
    grid: Grid
    traits: Traits
    tracer: str  # the tracked variable's name in the file
    level: float | None  # as it was asked for


def probe_frames(
    path: Path, variables: Sequence[str], level: float | None = None, strict: bool = True
) -> list[Frame]:
    """List a file's time steps from its header and coordinates. It must have `variables`: a tracer, then any winds.

    Runs that began under earlier listing rules are not `strict`. They go by names, and not by what CF's attributes say.
    """
    with opened(path) as dataset:
        plane = cf.plane_of(path, dataset, strict)
        if plane.mapping is not None and variables[1:]:
            raise DataError(
                f"{path} is on a projected grid, whose winds are not read as labels. Regrid it to latitudes and "
                "longitudes, or use task.loss=unsupervised."
            )
        fields = cf.fields_of(path, dataset, variables)
        if plane.rows.ndim == plane.columns.ndim == 1:
            check_pixels(path, len(plane.rows), len(plane.columns))
        cf.wind_factors(path, fields[1:], strict)
        clocks = [clock_of(path, dataset, field, strict) for field in fields]
        seconds = clocks[0].seconds(path, netcdf4())
        levels = []
        for field, clock in zip(fields, clocks, strict=True):
            if plane.dimensions & clock.sizes.keys():
                raise DataError(f"{path}: {clock.time.name} varies across the map. Give each map one time.")
            if clock != clocks[0] and not np.array_equal(clock.seconds(path, netcdf4()), seconds):
                raise DataError(
                    f"{path}: {field.name} has other times than {fields[0].name}. Give them the same."
                )
            index = cf_levels.map_index(
                path, dataset, plane, field, clock.index_of(np.arange(len(seconds))), level
            )
            levels.append(cf_levels.levels_of(dataset, field, index, len(seconds)))
        grid = _grid(path, plane)
        frames = [
            Frame(path, step, time, grid, Traits(), fields[0].name, level)
            for step, time in enumerate(seconds.tolist())
        ]
        if not strict:
            return frames
        if plane.mapping is None:
            cf.check_degrees(path, plane)
        cf_levels.check_levels(path, fields, levels, level)
        shared = units.plain(fields[0]), clocks[0].calendar, _projection_in_words(plane)
        stated = [each for its in levels for each in its]
        return [
            each._replace(traits=Traits(cf_levels.in_words(stated, each.step), *shared)) for each in frames
        ]


def _grid(path: Path, plane: cf.Plane) -> Grid:
    rows, columns = _axes(path, plane)
    if plane.mapping is None and np.abs(rows).max() > 90.001:
        raise DataError(f"{path} has latitudes beyond 90. They must be in degrees.")
    south, north = sorted(rows[[0, -1]].tolist())
    west, east = sorted(columns[[0, -1]].tolist())
    return Grid(len(rows), len(columns), south, north, west, east, plane.mapping is not None)


def _projection_in_words(plane: cf.Plane) -> str:
    """Two satellites have the same axes, and differ only in these numbers."""
    stated = {} if plane.mapping is None else cf.attributes_of(plane.mapping)
    angles = sorted(name for name in stated if "itude" in name and not isinstance(stated[name], str))
    return " ".join(f"{name}={np.ravel(stated[name])[0]:g}" for name in angles)


def has_winds(path: Path) -> bool:
    """Tell whether a file has both winds under their usual names."""
    with opened(path) as dataset:
        return all(cf.candidates(dataset, [name]) for name in cf.WINDS)


def read_fields(
    frame: Frame, variables: Sequence[str], level: float | None = None, strict: bool = True
) -> list[Floats]:
    """Return a tracer and any winds in m/s, each as H x W, unpacked, with NaN where it is missing."""
    path = frame.file
    maps = []
    with opened(path) as dataset:
        plane = cf.plane_of(path, dataset, strict)
        order = order_of(path, plane)
        fields = cf.fields_of(path, dataset, variables)
        factors = [1, *cf.wind_factors(path, fields[1:], strict)]
        for field, factor in zip(fields, factors, strict=True):
            when = clock_of(path, dataset, field, strict).index_of(frame.step)
            stored = field[tuple(cf_levels.map_index(path, dataset, plane, field, when, level).values())]
            values = np.ma.filled(stored.astype(np.float32, copy=False), np.nan) * np.float32(factor)
            values[np.isinf(values)] = np.nan
            if field.name == abi.RADIANCE:
                values = abi.calibrated(dataset, values)
            row_axis, column_axis = (field.dimensions.index(axis.dimensions[0]) for axis in plane[:2])
            maps.append((values.T if row_axis > column_axis else values)[order])
    return maps


def read_mapping(path: Path) -> dict[str, Any]:
    """Return CF's attributes of a file's projection, with its lengths in metres, as those of its `Grid` are."""
    with opened(path) as dataset:
        plane = cf.plane_of(path, dataset)
        return in_metres(path, cf.attributes_of(plane.mapping), plane)


def _axes(path: Path, plane: cf.Plane) -> list[Any]:
    """Return the evenly spaced rows and columns: in a projection's metres, or in degrees across the date line."""
    axes = []
    for axis in plane[:2]:
        values = cf.numbers(axis)
        is_projected = plane.mapping is not None
        values = (
            values * unit_of(path, axis, plane.mapping) if is_projected else np.unwrap(values, period=360)
        )
        if not _is_even(values):
            raise DataError(
                f"{path}: {axis.name} must hold two or more evenly spaced values. Regrid the file."
            )
        axes.append(values)
    return axes


def _is_even(values: Any) -> bool:
    if len(values) < 2 or not np.isfinite(values).all():
        return False
    even, step = np.linspace(values[0], values[-1], len(values), retstep=True)
    return bool(np.abs(values - even).max() < GRID_TOLERANCE * abs(step))


def order_of(path: Path, plane: cf.Plane) -> tuple[slice, ...]:
    """Return the slices that turn the file's order into ours, and back."""
    return tuple(slice(None, None, 1 if axis[1] > axis[0] else -1) for axis in _axes(path, plane))
