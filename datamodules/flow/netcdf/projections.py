"""Projected grids, such as a satellite's own, whose rows and columns do not run north and east."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from taskzoo.datamodules.flow.batch import Floats
from taskzoo.datamodules.flow.netcdf import units
from taskzoo.datamodules.flow.netcdf.cf import Plane
from taskzoo.datamodules.flow.winds import Grid
from taskzoo.errors import DataError, import_extra

#: A full disk is converted in pieces of about this many pixels, to bound the memory.
PIECE = 2**20


def unit_of(path: Path, axis: Any, mapping: Any) -> float:
    """Return how many metres one unit of a projected axis is, or how many degrees under a rotated pole."""
    kind = getattr(mapping, "grid_mapping_name", None)
    radians = units.size_in(units.RADIANS, axis)
    if kind == "rotated_latitude_longitude":
        return math.degrees(radians) if radians else 1
    if kind == "geostationary" and radians:
        return radians * float(mapping.perspective_point_height)
    if not (metres := units.size_in(units.METRES, axis)):
        stated = getattr(axis, "units", "")
        raise DataError(f"{path}: {axis.name} is in '{stated}'. A projected axis must be in m, km or feet.")
    return metres


def in_metres(path: Path, attributes: Mapping[str, Any], plane: Plane) -> dict[str, Any]:
    """CF gives the false origin in the units of the axes, but pyproj takes it for metres."""
    axes = {"false_easting": plane.columns, "false_northing": plane.rows}
    return {
        name: float(value) * unit_of(path, axes[name], plane.mapping) if name in axes else value
        for name, value in attributes.items()
    }


def geodesic_winds(
    path: Path, flow: Floats, grid: Grid, mapping: Mapping[str, Any], seconds: float
) -> Floats:
    """Turn 2 x H x W flow on `grid` into true eastward and northward m/s. Off the Earth they are NaN.

    Each wind is the geodesic from a pixel to where its flow ends. `mapping` holds CF's attributes of the projection.
    """
    pyproj = import_extra("pyproj", "geo", f"Finding winds on the projected grid of {path}")
    try:
        projection = pyproj.CRS.from_cf(dict(mapping))
    except (pyproj.exceptions.CRSError, KeyError) as error:
        raise DataError(
            f"{path}: its grid_mapping does not describe a projection in full ({error})."
        ) from None
    to_degrees = pyproj.Transformer.from_crs(projection, "EPSG:4326", always_xy=True).transform
    ellipsoid = projection.get_geod()
    # A projection that is given as `crs_wkt` has a unit of its own.
    unit = projection.axis_info[0].unit_conversion_factor if projection.is_projected else 1
    x, x_step = np.linspace(grid.west / unit, grid.east / unit, grid.width, retstep=True)
    y, y_step = np.linspace(grid.south / unit, grid.north / unit, grid.height, retstep=True)
    winds = np.empty_like(flow)
    rows = max(1, PIECE // grid.width)
    for top in range(0, grid.height, rows):
        across, along = flow[:, top : top + rows].astype(np.float64)
        start_x, start_y = np.meshgrid(x, y[top : top + rows])
        end = to_degrees(start_x + across * x_step, start_y + along * y_step)
        bearing, _, metres = ellipsoid.inv(*to_degrees(start_x, start_y), *end)
        winds[:, top : top + rows] = (
            metres / seconds * np.stack([np.sin(np.radians(bearing)), np.cos(np.radians(bearing))])
        )
    return winds
