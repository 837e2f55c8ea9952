"""Picks one map out of a NetCDF field, and tells which vertical level it is at."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from taskzoo.datamodules.flow.netcdf import cf, units
from taskzoo.datamodules.flow.netcdf.cf_times import values_at
from taskzoo.errors import MOST_LISTED, DataError

#: Coordinates with these words in their names, or with CF's marks of a vertical axis, are levels.
LEVEL_WORDS = ("lev", "pres", "isobaric", "height", "alt", "depth")
#: A scalar with one of these names is the level even of a field that does not list it among its coordinates.
LEVEL_NAMES = ("lev", "level", "plev", "pressure_level", "isobaricInhPa")

#: A vertical coordinate, and its value at each time step.
Levels = list[tuple[Any, Any]]


def map_index(
    path: Path, dataset: Any, plane: cf.Plane, field: Any, when: Mapping[str, Any], level: float | None
) -> dict[str, Any]:
    """Return the index along each dimension of `field`, for its map at `level` and at the time index `when`."""
    if plane.rows.ndim != 1 or plane.columns.ndim != 1 or len(plane.dimensions & set(field.dimensions)) != 2:
        raise DataError(
            f"{path}: {field.name} is not on a latitude-longitude grid, nor on a projected one with a CF "
            "grid_mapping. Regrid it to one."
        )
    axes = {each.dimensions: each for each in reversed(_verticals(dataset, field))}
    index: dict[str, Any] = {}
    for dimension, size in zip(field.dimensions, field.shape, strict=True):
        if dimension in plane.dimensions:
            index[dimension] = slice(None)
        elif dimension in when:
            index[dimension] = when[dimension]
        elif (dimension,) in axes and (size > 1 or level is not None):
            index[dimension] = _level_index(path, field, axes[dimension,], level)
        elif size == 1:
            index[dimension] = 0
        else:
            raise DataError(
                f"{path}: {field.name} has {size} steps of {dimension}. Put each in a folder of its own."
            )
    return index


def levels_of(dataset: Any, field: Any, index: Mapping[str, Any], count: int) -> Levels:
    """Return the levels that `field` states for the `count` time steps of `index`."""
    picked = {name for name, place in index.items() if not isinstance(place, slice)}
    stated = [each for each in _verticals(dataset, field) if set(each.dimensions) <= picked]
    found = [(each, values_at(each, index, count)) for each in stated]
    return [(axis, values) for axis, values in found if np.isfinite(values).all()]


def check_levels(path: Path, fields: Sequence[Any], levels: Sequence[Levels], level: float | None) -> None:
    """Refuse fields that are not at `level`, and winds of another pressure than the tracer's."""
    stated = [(field, *each) for field, its in zip(fields, levels, strict=True) for each in its]
    if level is not None and stated and not any(_matches(values, level).all() for _, _, values in stated):
        field, axis, values = stated[0]
        raise _other_level(path, field, axis, np.unique(values), level)
    pressures = {
        field.name: in_words(on_pressure, 0)
        for field, its in zip(fields, levels, strict=True)
        if (on_pressure := [each for each in its if units.size_in(units.HECTOPASCALS, each[0])])
    }
    if len(set(pressures.values())) > 1:
        places = ", ".join(f"{name} is at {pressure}" for name, pressure in pressures.items())
        raise DataError(f"{path}: {places}. Name winds of the tracked level with data.wind_variables.")


def in_words(levels: Levels, step: int) -> str:
    """Name the levels at a time step, with pressures in hPa so that files in other units compare."""
    words = set()
    for axis, values in levels:
        factor = units.size_in(units.HECTOPASCALS, axis)
        words.add(f"{values[step] * (factor or 1):.5g} {'hPa' if factor else units.plain(axis)}".rstrip())
    return " and ".join(sorted(words))


def _verticals(dataset: Any, field: Any) -> list[Any]:
    found = [each for each in cf.coordinates_of(dataset, field) if _is_vertical(each)]
    named = [dataset.variables[name] for name in LEVEL_NAMES if name in dataset.variables]
    return found or [each for each in named if not each.ndim and _is_vertical(each)]


def _is_vertical(axis: Any) -> bool:
    is_marked = getattr(axis, "axis", "") == "Z" or hasattr(axis, "positive")
    is_named = any(word in axis.name.lower() for word in LEVEL_WORDS)
    is_pressure = units.size_in(units.HECTOPASCALS, axis) is not None
    return (is_marked or is_named or is_pressure) and np.dtype(axis.dtype).kind in "fiu"


def _matches(levels: Any, level: float) -> Any:
    return np.isclose(levels, level, rtol=1e-5, atol=0)  # model levels have more digits than anyone types


def _level_index(path: Path, field: Any, axis: Any, level: float | None) -> int:
    levels = cf.numbers(axis)
    if level is not None and (matches := np.flatnonzero(_matches(levels, level))).size:
        return int(matches[0])
    raise _other_level(path, field, axis, levels, level)


def _other_level(path: Path, field: Any, axis: Any, levels: Any, level: float | None) -> DataError:
    cause = f"has {len(levels)} steps of {axis.name}" if level is None else f"has no {axis.name} {level:g}"
    values = [f"{each:g}" for each in levels]
    if len(values) > MOST_LISTED:  # ERA5 has 137 model levels
        values[MOST_LISTED - 1 : -1] = ["..."]
    listed = f"{', '.join(values)} {getattr(axis, 'units', '')}".rstrip()
    return DataError(
        f"{path}: {field.name} {cause}. Set data.level to {'one of ' * (len(levels) > 1)}{listed}."
    )
