"""Writes winds on the grid of the frames that they come from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from taskzoo.datamodules.flow.batch import Floats
from taskzoo.datamodules.flow.netcdf import cf, cf_levels
from taskzoo.datamodules.flow.netcdf.cf_times import EPOCH, clock_of
from taskzoo.datamodules.flow.netcdf.files import created, opened
from taskzoo.datamodules.flow.netcdf.frames import Frame, order_of
from taskzoo.datamodules.flow.netcdf.tracking import FLAG_MEANINGS

LATITUDE_ATTRIBUTES = {"standard_name": "latitude", "units": "degrees_north"}
LONGITUDE_ATTRIBUTES = {"standard_name": "longitude", "units": "degrees_east"}
FLAG_ATTRIBUTES = {
    "flag_values": np.arange(len(FLAG_MEANINGS), dtype=np.int8),
    "flag_meanings": " ".join(FLAG_MEANINGS),
}


def write_winds(
    path: Path, winds: Floats, frame: Frame, conversion: str, seconds: float, maps: Mapping[str, Any]
) -> None:
    """Write 2 x H x W winds as CF-style `U` and `V`, with the grid, time and level of `frame`, and other `maps`.

    `seconds` lie between the frames.
    """
    with opened(frame.file) as source:
        plane = cf.plane_of(frame.file, source)
        order = order_of(frame.file, plane)
        mapping = None if plane.mapping is None else cf.attributes_of(plane.mapping)
        coordinates = {
            "time": (
                np.array([frame.seconds]),
                {"standard_name": "time", "units": EPOCH, "calendar": frame.traits.calendar},
            ),
            plane.rows.name: (
                plane.rows[:],
                cf.attributes_of(plane.rows) if mapping else LATITUDE_ATTRIBUTES,
            ),
            plane.columns.name: (
                plane.columns[:],
                cf.attributes_of(plane.columns) if mapping else LONGITUDE_ATTRIBUTES,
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
    with created(path) as output:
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
    return {axis.name: (float(values[0]), cf.attributes_of(axis)) for axis, values in stated}
