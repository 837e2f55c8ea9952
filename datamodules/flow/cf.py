"""Finds the fields, axes, levels and times of an open NetCDF dataset, by their usual names or CF's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taskzoo.errors import DataError, suggestion
from taskzoo.io.kinds import some
from taskzoo.io.limits import check_pixels

#: The names that we write, and look for unless `data.wind_variables` gives others.
WINDS = ("U", "V")
WIND_STANDARD_NAMES = dict(zip(WINDS, ("eastward_wind", "northward_wind"), strict=True))
LATITUDE = ("lat", "latitude")
LONGITUDE = ("lon", "longitude")
PROJECTED_ROWS = ("y", "projection_y_coordinate", "projection_y_angular_coordinate", "grid_latitude")
PROJECTED_COLUMNS = ("x", "projection_x_coordinate", "projection_x_angular_coordinate", "grid_longitude")
TIME = ("time", "valid_time")
#: Dimensions with these names, or with CF's marks of a vertical axis, are what `data.level` chooses from.
LEVEL_WORDS = ("lev", "pres", "isobaric", "height", "alt", "depth")


class Plane(NamedTuple):
    """The coordinate variables of a file's maps, and the variable that describes their projection, if any."""

    rows: Any
    columns: Any
    mapping: Any = None


def candidates(dataset: Any, names: Sequence[str]) -> list[Any]:
    """Return the variable with one of `names` in any letter case, or else all whose standard name it is."""
    names = [*names, *(WIND_STANDARD_NAMES[name] for name in names if name in WINDS)]
    variables = {name.lower(): variable for name, variable in dataset.variables.items()} | dataset.variables
    for name in names:
        for spelling in (name, name.lower()):
            if spelling in variables:
                return [variables[spelling]]
    found = [each for each in dataset.variables.values() if getattr(each, "standard_name", None) in names]
    # Satellites' files call several things a time, but mark only one as an axis.
    return [each for each in found if hasattr(each, "axis")] or found


def find(path: Path, dataset: Any, names: Sequence[str], advice: str = "") -> Any:
    """Return the one variable that `names` stand for. `advice` says which key names another."""
    found = candidates(dataset, names)
    if len(found) == 1:
        return found[0]
    if found:
        cause = f"has several variables that may be {names[0]}: {some([each.name for each in found])}."
    else:
        hint = suggestion(names[0], dataset.variables) if dataset.variables else "It holds none."
        cause = f"has no variable {' or '.join(names)}. {hint}"
    raise DataError(f"{path} {cause} {advice}".rstrip())


def plane_of(path: Path, dataset: Any) -> Plane:
    named = {getattr(each, "grid_mapping", None) for each in dataset.variables.values()}
    mappings = [
        variable
        for name, variable in dataset.variables.items()
        if name in named and getattr(variable, "grid_mapping_name", None) != "latitude_longitude"
    ]
    has_latitude_axis = any(each.dimensions == (each.name,) for each in candidates(dataset, LATITUDE))
    if has_latitude_axis or not mappings:
        return Plane(find(path, dataset, LATITUDE), find(path, dataset, LONGITUDE))
    if len(mappings) > 1:
        raise DataError(f"{path} has fields in {len(mappings)} projections. Save each in a file of its own.")
    return Plane(find(path, dataset, PROJECTED_ROWS), find(path, dataset, PROJECTED_COLUMNS), mappings[0])


def fields_of(path: Path, dataset: Any, names: Sequence[str]) -> list[Any]:
    """Return the tracer, which is named first, and then any winds."""
    tracer = find(path, dataset, names[:1], "Name the field to track with data.variable.")
    advice = "Name the winds with data.wind_variables, or do without them with task.loss=unsupervised."
    winds = [find(path, dataset, [name], advice) for name in names[1:]]
    for wind in winds:
        units = str(getattr(wind, "units", ""))
        if units.lower().startswith(("k", "cm", "mph", "mi")):
            raise DataError(f"{path}: {wind.name} is in {units}. Convert it to m/s.")
    return [tracer, *winds]


def map_index(
    path: Path, dataset: Any, plane: Plane, field: Any, step: int, level: float | None
) -> tuple[Any, ...]:
    """Return the index of the one map of `field` at this time step and level."""
    across = {*plane.rows.dimensions, *plane.columns.dimensions}
    if plane.rows.ndim != 1 or plane.columns.ndim != 1 or len(across & set(field.dimensions)) != 2:
        raise DataError(
            f"{path}: {field.name} is not on a latitude-longitude grid, nor on a projected one with a CF "
            "grid_mapping. Regrid it to one."
        )
    check_pixels(path, len(plane.rows), len(plane.columns))
    times = find(path, dataset, TIME).dimensions
    index: list[Any] = []
    for dimension, size in zip(field.dimensions, field.shape, strict=True):
        if dimension in across:
            index.append(slice(None))
        elif dimension in times:
            index.append(step if size > 1 else 0)
        elif _is_vertical(dataset, dimension) and (size > 1 or level is not None):
            index.append(_level_index(path, field, dataset[dimension], level))
        elif size == 1:
            index.append(0)
        else:
            raise DataError(
                f"{path}: {field.name} has {size} steps of {dimension}. Put each in a folder of its own."
            )
    return tuple(index)


def _is_vertical(dataset: Any, dimension: str) -> bool:
    if (axis := dataset.variables.get(dimension)) is None:
        return False
    is_marked = getattr(axis, "axis", "") == "Z" or hasattr(axis, "positive")
    is_pressure = getattr(axis, "units", "") in ("Pa", "hPa", "mb", "mbar", "millibar", "millibars")
    return is_marked or is_pressure or any(word in dimension.lower() for word in LEVEL_WORDS)


def _level_index(path: Path, field: Any, axis: Any, level: float | None) -> int:
    levels = np.ma.filled(axis[:].astype(np.float64), np.nan)
    # Model levels are stored with more digits than anyone types.
    if level is not None and (matches := np.flatnonzero(np.isclose(levels, level, rtol=1e-5, atol=0))).size:
        return int(matches[0])
    cause = f"has {len(levels)} steps of {axis.name}" if level is None else f"has no {axis.name} {level:g}"
    listed = f"{', '.join(f'{each:g}' for each in levels)} {getattr(axis, 'units', '')}".rstrip()
    raise DataError(f"{path}: {field.name} {cause}. Set data.level to one of {listed}.")
