"""Finds the fields and the axes of an open NetCDF dataset, by their usual names or CF's."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taskzoo.datamodules.flow.netcdf import units
from taskzoo.errors import DataError, suggestion
from taskzoo.io.kinds import some

#: The names that we write, and look for unless `data.wind_variables` gives others.
WINDS = ("U", "V")
WIND_STANDARD_NAMES = dict(zip(WINDS, ("eastward_wind", "northward_wind"), strict=True))
LATITUDE = ("lat", "latitude")
LONGITUDE = ("lon", "longitude")
#: CF also knows these two by their units alone.
AXIS_UNITS: dict[tuple[str, ...], tuple[str, ...]] = {
    LATITUDE: ("degreesnorth", "degreenorth", "degreesn", "degreen"),
    LONGITUDE: ("degreeseast", "degreeeast", "degreese", "degreee"),
}
PROJECTED_ROWS = ("y", "projection_y_coordinate", "projection_y_angular_coordinate", "grid_latitude")
PROJECTED_COLUMNS = ("x", "projection_x_coordinate", "projection_x_angular_coordinate", "grid_longitude")
#: How the attributes begin that say how a variable is stored, or that name other variables.
_OF_STORAGE = re.compile("_|scale_factor|add_offset|missing_value|valid_|bounds|coordinates|formula_terms")


class Plane(NamedTuple):
    """The coordinate variables of a file's maps, and the variable that describes their projection, if any."""

    rows: Any
    columns: Any
    mapping: Any = None

    @property
    def dimensions(self) -> set[str]:
        return {*self.rows.dimensions, *self.columns.dimensions}


def standard_name(variable: Any) -> str:
    return str(getattr(variable, "standard_name", ""))


def numbers(variable: Any) -> Any:
    """Return all of a variable's values, with NaN where they are missing."""
    return np.ma.filled(np.ma.asarray(variable[...]).astype(np.float64), np.nan)


def attributes_of(variable: Any) -> dict[str, Any]:
    """Return the attributes that still hold for a variable's values once they are unpacked."""
    return {name: variable.getncattr(name) for name in variable.ncattrs() if not _OF_STORAGE.match(name)}


def coordinates_of(dataset: Any, field: Any) -> list[Any]:
    """Return the variables that say where and when `field` is: those of its dimensions, and those that it names."""
    names = dict.fromkeys([*field.dimensions, *str(getattr(field, "coordinates", "")).split()])
    return [dataset.variables[name] for name in names if name in dataset.variables]


def candidates(dataset: Any, names: Sequence[str]) -> list[Any]:
    """Return the variable with one of `names` in any letter case, or else all that CF's attributes mark as it."""
    axis_units = AXIS_UNITS.get(tuple(names), ())
    names = [*names, *(WIND_STANDARD_NAMES[name] for name in names if name in WINDS)]
    variables = {name.lower(): variable for name, variable in dataset.variables.items()} | dataset.variables
    for name in names:
        for spelling in (name, name.lower()):
            if spelling in variables:
                return [variables[spelling]]
    everything = dataset.variables.values()
    found = [each for each in everything if standard_name(each) in names]
    found = found or [each for each in everything if _is_axis(each) and units.plain(each) in axis_units]
    # Satellites' files give the image's centre the standard name of its axis.
    return [each for each in found if hasattr(each, "axis")] or found


def _is_axis(variable: Any) -> bool:
    return bool(variable.dimensions == (variable.name,))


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


def plane_of(path: Path, dataset: Any, strict: bool = True) -> Plane:
    """Unless `strict`, an axis called `lat` is a latitude even if it says that its pole is rotated."""
    # The long form of the attribute is `crs: x y`.
    named = {
        word.rstrip(":")
        for each in dataset.variables.values()
        for word in str(getattr(each, "grid_mapping", "")).split()
        if word.endswith(":") or word == each.grid_mapping
    }
    mappings = [
        variable
        for name, variable in dataset.variables.items()
        if name in named and getattr(variable, "grid_mapping_name", None) != "latitude_longitude"
    ]
    has_latitude_axis = any(
        _is_axis(each) and not (strict and standard_name(each) in PROJECTED_ROWS)
        for each in candidates(dataset, LATITUDE)
    )
    if has_latitude_axis or not mappings:
        return Plane(find(path, dataset, LATITUDE), find(path, dataset, LONGITUDE))
    if len(mappings) > 1:
        raise DataError(f"{path} has fields in {len(mappings)} projections. Save each in a file of its own.")
    return Plane(find(path, dataset, PROJECTED_ROWS), find(path, dataset, PROJECTED_COLUMNS), mappings[0])


def check_degrees(path: Path, plane: Plane) -> None:
    """Refuse axes that are called latitude and longitude, but say that they are something else."""
    for axis in plane[:2]:
        if standard_name(axis) in (*PROJECTED_ROWS, *PROJECTED_COLUMNS):
            raise DataError(
                f"{path}: {axis.name} is a {standard_name(axis)}, but no field names a grid_mapping. Add one."
            )
        if units.size_in(units.RADIANS | units.METRES, axis):
            raise DataError(f"{path}: {axis.name} is in {axis.units}. It must be in degrees.")


def fields_of(path: Path, dataset: Any, names: Sequence[str]) -> list[Any]:
    """Return the tracer, which is named first, and then any winds."""
    tracer = find(path, dataset, names[:1], "Name the field to track with data.variable.")
    advice = "Name the winds with data.wind_variables, or do without them with task.loss=unsupervised."
    return [tracer, *(find(path, dataset, [name], advice) for name in names[1:])]


def wind_factors(path: Path, winds: Sequence[Any], strict: bool = True) -> list[float]:
    """Return what turns the eastward and the northward wind into m/s. One that states no units is in m/s.

    Unless `strict`, so is any whose units do not begin like knots, kilometres, centimetres or miles.
    """
    factors = []
    for wind, wrong in zip(winds, reversed(WIND_STANDARD_NAMES.values()), strict=False):
        if strict and standard_name(wind) in (wrong, "wind_speed"):
            raise DataError(
                f"{path}: {wind.name} is the {standard_name(wind)}. data.wind_variables must name the eastward "
                "wind, and then the northward one."
            )
        is_read = units.plain(wind) if strict else units.plain(wind).startswith(("k", "cm", "mph", "mi"))
        factor = units.size_in(units.METRES_A_SECOND, wind) if is_read else 1
        if not factor:
            raise DataError(
                f"{path}: {wind.name} is in '{wind.units}', not a known speed. Convert it to m/s."
            )
        factors.append(factor)
    return factors
