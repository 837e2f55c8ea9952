"""A field of PIV vectors as OpenPIV's table, and as NetCDF. Both say which way y points, and their units."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import netcdf_file

from taskzoo.errors import DataError
from taskzoo.io.files import atomic_write
from taskzoo.measures.vectors import Scale, VectorField, vorticity

COLUMNS = ("x", "y", "u", "v", "flags", "mask")
AXES = "y points up from the frame's lower left corner, so v is positive upwards and vorticity anticlockwise"
FILE_ATTRIBUTES = {"Conventions": "CF-1.8", "source": "taskzoo", "y_direction": "up", "comment": AXES}


def write_table(path: Path, field: VectorField, scale: Scale) -> None:
    """As in OpenPIV, the first line names the columns, the top row comes first, and masked vectors are 0."""
    velocities = np.where(field.mask, 0, [field.u, field.v])
    table = np.stack([*np.meshgrid(field.x, field.y), *velocities, field.flags, field.mask], -1)
    units = f"x and y in {scale.length_unit}, u and v in {scale.length_unit}/{scale.time_unit}"
    header = "\t".join(COLUMNS) + f"\n{units}; {AXES}"
    with atomic_write(path, durable=False) as temporary:
        np.savetxt(temporary, table.reshape(-1, len(COLUMNS)), ["%.6e"] * 4 + ["%d"] * 2, "\t", header=header)


def write_netcdf(
    path: Path, field: VectorField, scale: Scale, more: Mapping[str, tuple[Any, dict[str, Any]]] | None = None
) -> None:
    """Write the classic format, which needs no extra. `more` are further maps, each with its attributes."""
    length = scale.length_unit
    variables = {
        "x": (field.x, {"long_name": "distance from the left edge", "units": length, "axis": "X"}),
        "y": (field.y, {"long_name": "distance up from the lower edge", "units": length, "axis": "Y"}),
        "u": (field.u, speed_attributes("velocity to the right", scale)),
        "v": (field.v, speed_attributes("velocity upwards", scale)),
        "vorticity": (vorticity(field), {"long_name": "dv/dx - du/dy", "units": f"{scale.time_unit}-1"}),
        "flags": (field.flags, {"flag_values": np.int8([0, 1]), "flag_meanings": "valid invalid"}),  # type: ignore[arg-type]
        "mask": (field.mask, {"flag_values": np.int8([0, 1]), "flag_meanings": "measured masked"}),  # type: ignore[arg-type]
    } | dict(more or {})
    stated = {"pixel_spacing_mm": scale.pixel_spacing, "frame_interval_s": scale.frame_interval}
    given = {name: np.array(value, float, ndmin=1) for name, value in stated.items() if value is not None}
    with atomic_write(path, durable=False) as temporary, netcdf_file(temporary, "w", version=2) as dataset:
        _describe(dataset, FILE_ATTRIBUTES | given)
        dataset.createDimension("y", len(field.y))
        dataset.createDimension("x", len(field.x))
        for name, (values, attributes) in variables.items():
            is_axis = values.ndim == 1
            kind = "d" if is_axis else {"f": "f", "b": "b", "i": "i"}[values.dtype.kind]
            variable = dataset.createVariable(name, kind, (name,) if is_axis else ("y", "x"))
            variable[:] = values
            _describe(variable, attributes | ({"_FillValue": np.float32("nan")} if kind == "f" else {}))


def speed_attributes(name: str, scale: Scale) -> dict[str, Any]:
    return {"long_name": name, "units": f"{scale.length_unit} {scale.time_unit}-1"}


def _describe(owner: object, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def read_vectors(path: Path, shape: tuple[int, int]) -> VectorField:
    """Read back a file of either kind, whose grid has `shape`."""
    try:
        if path.suffix == ".nc":
            with netcdf_file(path, mmap=False) as dataset:
                x, y, *maps = (dataset.variables[name][:] for name in COLUMNS)
        else:
            across, along, *maps = np.loadtxt(path, unpack=True).reshape(len(COLUMNS), *shape)
            x, y = across[0], along[:, 0]
        u, v, flags, mask = np.reshape(maps, (4, *shape)).astype(float)
    except (ValueError, TypeError, LookupError) as error:
        raise DataError(
            f"{path} has been changed, and cannot be read for the mean ({error}). Remove it, and add resume=auto."
        ) from None
    return VectorField(x.astype(float), y.astype(float), u, v, flags > 0, mask > 0)
