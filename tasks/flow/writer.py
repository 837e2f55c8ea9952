"""Writes predicted flow as .flo files, and winds as NetCDF, each with a picture."""

import math
from pathlib import Path

import numpy as np
from torch import Tensor

from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.datamodules.flow import FlowInput
from taskzoo.datamodules.flow.batch import PHOTO_OUTPUTS, WIND_OUTPUTS, Floats
from taskzoo.datamodules.flow.formats import write_flo
from taskzoo.datamodules.flow.netcdf import write_winds
from taskzoo.datamodules.flow.pictures import flow_colours
from taskzoo.datamodules.flow.winds import Grid, regrid
from taskzoo.io.files import atomic_write
from taskzoo.io.images import write_image

#: How many arrows go along a picture's longer side.
ARROWS = 32
#: At most this many cells of colour go along it.
CELLS = 1200


class FlowWriter(Writer):
    def __init__(self, folder: OutputFolder, wind_conversion: str) -> None:
        super().__init__(folder)
        self.wind_conversion = wind_conversion

    def add(self, batch: FlowInput, prediction: Tensor) -> None:
        for index, (name, frame) in enumerate(zip(batch.name, batch.frame, strict=True)):
            flow = prediction[index].cpu()
            if frame is None:
                flo, picture = (self.folder.path(output.format(name)) for output in PHOTO_OUTPUTS)
                write_flo(flo, flow.permute(1, 2, 0).numpy())
                write_image(picture, flow_colours(flow))
            else:
                netcdf, picture = (self.folder.path(output.format(name)) for output in WIND_OUTPUTS)
                winds = regrid((flow * batch.wind_scale[index].cpu()).numpy(), frame.grid)
                winds[:, batch.missing[index].cpu().numpy()] = np.nan
                write_winds(netcdf, winds, frame, self.wind_conversion)
                draw_winds(picture, winds, frame.grid)


def draw_winds(path: Path, winds: Floats, grid: Grid) -> None:
    """Save a map of 2 x H x W winds: arrows over their speed, and grey where they are missing."""
    from matplotlib.figure import Figure  # slow to import, and only needed here

    longer = max(grid.height, grid.width)
    cell = math.ceil(longer / CELLS)
    step = math.ceil(longer / ARROWS)
    latitudes = np.linspace(grid.south, grid.north, grid.height)
    longitudes = np.linspace(grid.west, grid.east, grid.width)
    figure = Figure(figsize=(9, 1 + 7 * min(1.0, max(0.25, grid.height / grid.width))), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="degrees east", ylabel="degrees north", facecolor="0.6")
    speed = np.hypot(*winds[:, ::cell, ::cell])
    extent = (grid.west, grid.east, grid.south, grid.north)
    image = axes.imshow(speed, "YlGnBu", origin="lower", extent=extent, aspect="auto", vmin=0)
    figure.colorbar(image, label="wind speed (m/s)")
    rows, columns = (slice(min(step, side) // 2, None, step) for side in grid[:2])
    east, north = np.ma.masked_invalid(winds[:, rows, columns])
    fastest = float(np.nanmax(speed, initial=1e-3))
    arrows = {"scale": fastest * ARROWS, "color": "black", "edgecolor": "white", "linewidth": 0.3}
    axes.quiver(longitudes[columns], latitudes[rows], east, north, pivot="middle", **arrows)  # type: ignore[arg-type]
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        figure.savefig(file, format="png", dpi=110)
