"""Reads and writes fields on an even latitude-longitude grid.

In memory rows always run south to north and columns west to east; files keep their own order.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taskzoo.datamodules.flow.batch import Floats
from taskzoo.datamodules.flow.winds import Grid
from taskzoo.errors import DataError, UserError, import_extra, suggestion
from taskzoo.io.files import atomic_write, unreadable
from taskzoo.io.kinds import format_of
from taskzoo.io.limits import check_pixels

NETCDF_SUFFIXES = (".nc", ".nc4")
WINDS = ("U", "V")
LATITUDE = ("lat", "latitude")
LONGITUDE = ("lon", "longitude")
TIME = ("time", "valid_time")
EPOCH = "seconds since 1970-01-01 00:00:00"
#: How far a coordinate may lie from an even grid, as a share of its step.
GRID_TOLERANCE = 0.25


class Frame(NamedTuple):
    """One time step of a file."""

    file: Path
    step: int
    seconds: float  # since EPOCH
    grid: Grid


def probe_frames(path: Path, variables: Sequence[str]) -> list[Frame]:
    """List a file's time steps from its header and coordinates, making sure that it has `variables`."""
    with _opened(path) as dataset:
        for name in variables:
            _field(path, dataset, name)
        latitudes = _axis(path, dataset, LATITUDE)
        longitudes = _axis(path, dataset, LONGITUDE)
        if np.abs(latitudes).max() > 90.001:
            raise DataError(f"{path} has latitudes beyond 90. They must be in degrees.")
        ends = [float(end) for axis in (latitudes, longitudes) for end in sorted(axis[[0, -1]])]
        grid = Grid(len(latitudes), len(longitudes), *ends)
        return [Frame(path, step, seconds, grid) for step, seconds in enumerate(_times(path, dataset))]


def read_fields(frame: Frame, variables: Sequence[str]) -> list[Floats]:
    """Return each variable as H x W, unpacked, with NaN where it is missing."""
    path = frame.file
    fields = []
    with _opened(path) as dataset:
        rows = _variable(path, dataset, LATITUDE).dimensions[0]
        columns = _variable(path, dataset, LONGITUDE).dimensions[0]
        order = _order(path, dataset)
        for name in variables:
            variable = _field(path, dataset, name)
            dimensions = variable.dimensions
            where = [
                slice(None) if dimension in (rows, columns) else frame.step if size > 1 else 0
                for dimension, size in zip(dimensions, variable.shape, strict=True)
            ]
            values = np.ma.filled(variable[tuple(where)].astype(np.float32, copy=False), np.nan)
            values[np.isinf(values)] = np.nan
            fields.append((values.T if dimensions.index(rows) > dimensions.index(columns) else values)[order])
    return fields


def write_winds(path: Path, winds: Floats, frame: Frame, conversion: str) -> None:
    """Write 2 x H x W winds as CF-style `U` and `V`, with the coordinates and time of `frame`'s file."""
    with _opened(frame.file) as source:
        axes = {
            axis.name: axis[:] for axis in (_variable(frame.file, source, n) for n in (LATITUDE, LONGITUDE))
        }
        calendar = getattr(_variable(frame.file, source, TIME), "calendar", "standard")
        order = _order(frame.file, source)
    latitude, longitude = axes
    coordinates = (
        ("time", np.array([frame.seconds]), {"standard_name": "time", "units": EPOCH, "calendar": calendar}),
        (latitude, axes[latitude], {"standard_name": "latitude", "units": "degrees_north"}),
        (longitude, axes[longitude], {"standard_name": "longitude", "units": "degrees_east"}),
    )
    with _created(path) as output:
        output.setncatts({"Conventions": "CF-1.8", "source": "taskzoo", "wind_conversion": conversion})
        for name, values, attributes in coordinates:
            output.createDimension(name, len(values))
            output.createVariable(name, values.dtype.newbyteorder("="), (name,)).setncatts(attributes)
            output[name][:] = values
        for name, direction, wind in zip(WINDS, ("eastward", "northward"), winds, strict=True):
            variable = output.createVariable(
                name, "f4", ("time", *axes), fill_value=np.nan, compression="zlib", complevel=1
            )
            variable.setncatts({"standard_name": f"{direction}_wind", "units": "m s-1"})
            variable[0] = wind[order]


def _library() -> Any:
    return import_extra("netCDF4", "netcdf", "Reading NetCDF")


@contextmanager
def _created(path: Path) -> Iterator[Any]:
    library = _library()
    try:
        with atomic_write(path) as temporary, library.Dataset(temporary, "w", format="NETCDF4") as dataset:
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
        with library.Dataset(path) as dataset:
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


def _variable(path: Path, dataset: Any, names: Sequence[str]) -> Any:
    variables = {name.lower(): variable for name, variable in dataset.variables.items()} | dataset.variables
    for name in (*names, *map(str.lower, names)):
        if name in variables:
            return variables[name]
    hint = suggestion(names[0], dataset.variables) if dataset.variables else "It holds none."
    raise DataError(f"{path} has no variable {' or '.join(names)}. {hint}")


def _field(path: Path, dataset: Any, name: str) -> Any:
    """Return a variable that holds one map per time step."""
    variable = _variable(path, dataset, [name])
    axes = [_variable(path, dataset, names) for names in (LATITUDE, LONGITUDE)]
    plane = {dimension for axis in axes for dimension in axis.dimensions}
    if any(axis.ndim != 1 for axis in axes) or len(plane & set(variable.dimensions)) != 2:
        raise DataError(f"{path}: {name} is not on a latitude-longitude grid. Regrid it to one.")
    check_pixels(path, *(len(axis) for axis in axes))
    known = plane | set(_variable(path, dataset, TIME).dimensions)
    for dimension, size in zip(variable.dimensions, variable.shape, strict=True):
        if dimension not in known and size != 1:
            raise DataError(
                f"{path}: {name} has {size} steps of {dimension}. Put each in a folder of its own."
            )
    units = str(getattr(variable, "units", ""))
    if name in WINDS and units.lower().startswith(("k", "cm", "mph", "mi")):
        raise DataError(f"{path}: {name} is in {units}. Convert it to m/s.")
    return variable


def _axis(path: Path, dataset: Any, names: Sequence[str]) -> Any:
    """Return evenly spaced degrees, continued across the date line."""
    values = np.ma.filled(_variable(path, dataset, names)[:].astype(np.float64), np.nan)
    if len(values) > 1 and np.isfinite(values).all():
        values = np.unwrap(values, period=360)
        even, step = np.linspace(values[0], values[-1], len(values), retstep=True)
        if np.abs(values - even).max() < GRID_TOLERANCE * abs(step):
            return values
    raise DataError(f"{path}: {names[-1]} must hold two or more evenly spaced values. Regrid the file.")


def _order(path: Path, dataset: Any) -> tuple[slice, ...]:
    """Return the slices that turn the file's order into ours, and back."""
    starts = (_variable(path, dataset, names)[:2].tolist() for names in (LATITUDE, LONGITUDE))
    return tuple(slice(None, None, 1 if (second - first) % 360 < 180 else -1) for first, second in starts)


def _times(path: Path, dataset: Any) -> list[float]:
    time = _variable(path, dataset, TIME)
    library = _library()
    check_pixels(path, 1, time.size)
    values = np.ma.filled(np.ma.ravel(time[:]).astype(np.float64), np.nan)
    if time.ndim > 1 or not values.size or not np.isfinite(values).all():
        raise DataError(f"{path}: its time is empty or missing, so the frame cannot be put in order.")
    units = getattr(time, "units", "")
    calendar = getattr(time, "calendar", "standard")
    try:
        dates = library.num2date(values, units, calendar)
        return [float(seconds) for seconds in library.date2num(dates, EPOCH, calendar)]
    except (ValueError, OverflowError) as error:
        raise DataError(
            f"{path}: its time in '{units}' cannot be read ({error}). Use CF units, as in '{EPOCH}'."
        ) from error
