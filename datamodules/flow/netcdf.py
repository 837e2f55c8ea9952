"""Reads and writes fields on an even grid: of latitudes and longitudes, or of a projection.

In memory both coordinates always ascend, so rows run south to north; files keep their own order.
"""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taskzoo.datamodules.flow import abi, cf, cf_levels, units
from taskzoo.datamodules.flow.batch import Floats
from taskzoo.datamodules.flow.cf_times import EPOCH, clock_of
from taskzoo.datamodules.flow.projections import in_metres, unit_of
from taskzoo.datamodules.flow.tracking import FLAG_MEANINGS
from taskzoo.datamodules.flow.winds import Grid
from taskzoo.errors import DataError, UserError, import_extra
from taskzoo.io.files import atomic_write, unreadable
from taskzoo.io.kinds import format_of
from taskzoo.io.limits import check_pixels

NETCDF_SUFFIXES = (".nc", ".nc4")
#: How far a coordinate may lie from an even grid, as a share of its step.
GRID_TOLERANCE = 0.25
LATITUDE_ATTRIBUTES = {"standard_name": "latitude", "units": "degrees_north"}
LONGITUDE_ATTRIBUTES = {"standard_name": "longitude", "units": "degrees_east"}
FLAG_ATTRIBUTES = {
    "flag_values": np.arange(len(FLAG_MEANINGS), dtype=np.int8),
    "flag_meanings": " ".join(FLAG_MEANINGS),
}
#: Attributes that begin like this describe how a variable is stored, or name other variables.
OF_STORAGE = (
    "_",
    "scale_factor",
    "add_offset",
    "missing_value",
    "valid_",
    "bounds",
    "coordinates",
    "formula_terms",
)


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


#: The NetCDF and HDF5 libraries crash if two threads call them at once, as a reader and a writer would.
_LIBRARY_LOCK = threading.RLock()


def is_netcdf(file: Path) -> bool:
    return file.suffix.lower() in NETCDF_SUFFIXES


def probe_frames(
    path: Path, variables: Sequence[str], level: float | None = None, strict: bool = True
) -> list[Frame]:
    """List a file's time steps from its header and coordinates. It must have `variables`: a tracer, then any winds.

    Runs that began under earlier listing rules are not `strict`. They go by names, and not by what CF's attributes say.
    """
    with _opened(path) as dataset:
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
        seconds = clocks[0].seconds(path, _library())
        levels = []
        for field, clock in zip(fields, clocks, strict=True):
            if plane.dimensions & clock.sizes.keys():
                raise DataError(f"{path}: {clock.time.name} varies across the map. Give each map one time.")
            if clock != clocks[0] and not np.array_equal(clock.seconds(path, _library()), seconds):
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
    stated = {} if plane.mapping is None else _attributes(plane.mapping)
    angles = sorted(name for name in stated if "itude" in name and not isinstance(stated[name], str))
    return " ".join(f"{name}={np.ravel(stated[name])[0]:g}" for name in angles)


def has_winds(path: Path) -> bool:
    """Tell whether a file has both winds under their usual names."""
    with _opened(path) as dataset:
        return all(cf.candidates(dataset, [name]) for name in cf.WINDS)


def read_fields(
    frame: Frame, variables: Sequence[str], level: float | None = None, strict: bool = True
) -> list[Floats]:
    """Return a tracer and any winds in m/s, each as H x W, unpacked, with NaN where it is missing."""
    path = frame.file
    maps = []
    with _opened(path) as dataset:
        plane = cf.plane_of(path, dataset, strict)
        order = _order(path, plane)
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
    with _opened(path) as dataset:
        plane = cf.plane_of(path, dataset)
        return in_metres(path, _attributes(plane.mapping), plane)


def write_winds(
    path: Path, winds: Floats, frame: Frame, conversion: str, seconds: float, maps: Mapping[str, Any]
) -> None:
    """Write 2 x H x W winds as CF-style `U` and `V`, with the grid, time and level of `frame`, and other `maps`.

    `seconds` lie between the frames.
    """
    with _opened(frame.file) as source:
        plane = cf.plane_of(frame.file, source)
        order = _order(frame.file, plane)
        mapping = None if plane.mapping is None else _attributes(plane.mapping)
        coordinates = {
            "time": (
                np.array([frame.seconds]),
                {"standard_name": "time", "units": EPOCH, "calendar": frame.traits.calendar},
            ),
            plane.rows.name: (plane.rows[:], _attributes(plane.rows) if mapping else LATITUDE_ATTRIBUTES),
            plane.columns.name: (
                plane.columns[:],
                _attributes(plane.columns) if mapping else LONGITUDE_ATTRIBUTES,
            ),
        }
        levels = _levels(source, plane, frame)
    fields = {
        name: (wind, {"standard_name": cf.WIND_STANDARD_NAMES[name], "units": "m s-1"})
        for name, wind in zip(cf.WINDS, winds, strict=True)
    } | {
        name: (values, FLAG_ATTRIBUTES if name == "flags" else {"units": "1"})
        for name, values in maps.items()
    }
    shared = ({"grid_mapping": "crs"} if mapping else {}) | (
        {"coordinates": " ".join(levels)} if levels else {}
    )
    with _created(path) as output:
        output.setncatts({"Conventions": "CF-1.8", "source": "taskzoo", "wind_conversion": conversion})
        output.setncatts({"tracer": frame.tracer, "frame_interval_s": seconds})
        output.setncatts({"level": frame.traits.level} if frame.traits.level else {})
        for name, (value, attributes) in levels.items():
            output.createVariable(name, "f8").setncatts(attributes)
            output[name][...] = value
        for name, (values, attributes) in coordinates.items():
            output.createDimension(name, len(values))
            output.createVariable(name, values.dtype.newbyteorder("="), (name,)).setncatts(attributes)
            output[name][:] = values
        if mapping:
            output.createVariable("crs", "i4").setncatts(mapping)
        for name, (values, attributes) in fields.items():
            kind, fill = ("i1", None) if name == "flags" else ("f4", np.nan)
            variable = output.createVariable(
                name, kind, tuple(coordinates), fill_value=fill, compression="zlib", complevel=1
            )
            variable.setncatts(attributes | shared)
            variable[0] = values[order]


def _levels(dataset: Any, plane: cf.Plane, frame: Frame) -> dict[str, tuple[float, dict[str, Any]]]:
    """Return the vertical coordinates that the file states for a frame, each with its value and attributes."""
    field = dataset.variables[frame.tracer]
    when = clock_of(frame.file, dataset, field, True).index_of(np.array([frame.step]))
    index = cf_levels.map_index(frame.file, dataset, plane, field, when, frame.level)
    stated = cf_levels.levels_of(dataset, field, index, 1)
    return {axis.name: (float(values[0]), _attributes(axis)) for axis, values in stated}


def _attributes(variable: Any) -> dict[str, Any]:
    """Return those that still hold for its values once they are unpacked."""
    return {name: variable.getncattr(name) for name in variable.ncattrs() if not name.startswith(OF_STORAGE)}


def _library() -> Any:
    return import_extra("netCDF4", "netcdf", "Reading NetCDF")


@contextmanager
def _created(path: Path) -> Iterator[Any]:
    library = _library()
    try:
        with (
            _LIBRARY_LOCK,
            atomic_write(path) as temporary,
            library.Dataset(temporary, "w", format="NETCDF4") as dataset,
        ):
            yield dataset
    except (
        RuntimeError,
        OSError,
    ) as error:  # for a full disk, the library says "HDF error" or "Permission denied"
        cause = getattr(error, "strerror", None) or error
        raise UserError(
            f"{path}: the winds could not be written ({cause}). See if the disk is full."
        ) from None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    library = _library()
    try:
        with _LIBRARY_LOCK, library.Dataset(path) as dataset:
            if dataset.disk_format == "NETCDF3" and path.stat().st_size < _least_classic_size(dataset):
                raise DataError(f"{path} is cut off. Copy it again from its source.")
            yield dataset
    except UserError:
        raise
    except (OSError, RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
        raise _explain(path, error) from error


def _explain(path: Path, error: Exception) -> DataError:
    if isinstance(error, FileNotFoundError | PermissionError):
        return unreadable(path, error)
    if name := format_of(path):
        return DataError(f"{path} is {name}, not NetCDF. Unpack or convert it.")
    cause = getattr(error, "strerror", None) or error
    if not isinstance(error, OSError | RuntimeError) or "filter" in str(cause).lower():
        return DataError(
            f"{path} holds data of a kind that cannot be read ({cause}). Save it as plain numbers."
        )
    return DataError(f"{path} is cut off, damaged or not NetCDF ({cause}). Copy it again.")


def _least_classic_size(dataset: Any) -> int:
    """Add up a NetCDF-3 file's header and values, because the library reads zeros past a file's end."""
    count = 8 if dataset.data_model == "NETCDF3_64BIT_DATA" else 4
    offset = 4 if dataset.data_model == "NETCDF3_CLASSIC" else 8

    def counted(value: Any) -> int:
        size = len(value) if isinstance(value, str) else np.asarray(value).nbytes
        return count + 4 * math.ceil(size / 4)

    def attributes(owner: Any) -> int:
        return 4 + count + sum(counted(name) + 4 + counted(owner.getncattr(name)) for name in owner.ncattrs())

    size = 12 + 3 * count + sum(counted(name) + count for name in dataset.dimensions) + attributes(dataset)
    for name, variable in dataset.variables.items():
        size += counted(name) + count * (variable.ndim + 2) + attributes(variable) + 4 + offset
        size += math.prod(variable.shape) * variable.dtype.itemsize
    return size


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


def _order(path: Path, plane: cf.Plane) -> tuple[slice, ...]:
    """Return the slices that turn the file's order into ours, and back."""
    return tuple(slice(None, None, 1 if axis[1] > axis[0] else -1) for axis in _axes(path, plane))
