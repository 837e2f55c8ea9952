"""Drawn water-vapour images with the winds that carry them, 15 minutes apart: 12 days in train/, and one in new/."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import netcdf_file
from scipy.ndimage import map_coordinates

from taskzoo.datamodules.flow.particles import smooth_noise

SIZE, DEGREES, MINUTES = (160, 256), 0.0625, 15
METRES_A_DEGREE = 111_320
#: The air is drawn this many cells beyond each border, from where it blows in.
MARGIN = 64
#: For so many steps, the winds wind the broad pattern up before the first frame.
SPIN_UP = 16


def draw_winds(shape: tuple[int, int], random: np.random.RandomState) -> Any:
    """Return U and V in m/s: a westerly, with waves and a cyclone."""
    y, x = (np.arange(side) - side * random.uniform(0.42, 0.58) for side in shape)
    stream = 350 * smooth_noise(shape, 40, random) - 1200 * np.exp(-(x**2 + y[:, None] ** 2) / 36**2)
    return np.stack([random.uniform(5, 15) - np.gradient(stream, axis=0), np.gradient(stream, axis=1)])


def write_scene(folder: Path, day: int, loses_lines: bool) -> None:
    random = np.random.RandomState(day)
    shape = (SIZE[0] + 2 * MARGIN, SIZE[1] + 2 * MARGIN)
    lat, lon = (
        first + DEGREES * (np.arange(side) - MARGIN) for first, side in zip((35, -45), shape, strict=True)
    )
    u, v = draw_winds(shape, random)
    cells = np.stack([v, u / np.cos(np.radians(lat))[:, None]]) * 60 * MINUTES / (DEGREES * METRES_A_DEGREE)
    inner = (slice(MARGIN, -MARGIN),) * 2

    def at(field: Any, places: Any) -> Any:
        return map_coordinates(field, places, order=1, mode="mirror")

    # Where the air of each cell was 0, 1, 2... steps ago, by the midpoint rule.
    origins = [np.indices(shape, float)[:, *inner]]
    for _ in range(SPIN_UP + 3):
        halfway = origins[-1] - np.stack([at(part, origins[-1]) for part in cells]) / 2
        origins.append(origins[-1] - np.stack([at(part, halfway) for part in cells]))
    broad = sum(width / 2 * smooth_noise(shape, width, random) for width in (12, 6))
    fine = sum(width / 3 * smooth_noise(shape, width, random) for width in (3, 1.5))
    folder.mkdir(parents=True)
    for step in range(3):
        kelvin = 245 + at(broad, origins[SPIN_UP + step]) + at(fine, origins[step + 1])
        kelvin += random.normal(0, 0.15, SIZE)
        if loses_lines and step == 2:
            kelvin[120:124] = np.nan
        variables: dict[str, tuple[Any, str]] = {
            "time": ([MINUTES * step], f"minutes since 2024-05-{day:02} 12:00"),
            "lat": (lat[inner[0]], "degrees_north"),
            "lon": (lon[inner[1]], "degrees_east"),
            "brightness": ([kelvin], "K"),
            "U": ([u[inner]], "m s-1"),
            "V": ([v[inner]], "m s-1"),
        }
        with netcdf_file(folder / f"12{MINUTES * step:02}.nc", "w") as file:
            for name, (values, units) in variables.items():
                is_axis = np.ndim(values) == 1
                if is_axis:
                    file.createDimension(name, len(values))
                variable = file.createVariable(name, "f", (name,) if is_axis else ("time", "lat", "lon"))
                variable[:], variable.units = values, units


def write(folder: Path) -> None:
    for day in range(1, 14):
        is_new = day == 13
        scene = folder / ("new" if is_new else f"train/2024-05-{day:02}")
        write_scene(scene, day, loses_lines=is_new)
