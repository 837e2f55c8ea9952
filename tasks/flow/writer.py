"""Writes predicted flow as .flo files, and winds as NetCDF, each with a picture and any maps of confidence."""

import math
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.datamodules.flow.batch import CONFIDENCE_OUTPUTS, PHOTO_OUTPUTS, WIND_OUTPUTS, Floats, FlowInput
from taskzoo.datamodules.flow.formats import write_flo
from taskzoo.datamodules.flow.netcdf import read_mapping, write_winds
from taskzoo.datamodules.flow.pictures import flow_colours, longest, with_key
from taskzoo.datamodules.flow.projections import geodesic_winds
from taskzoo.datamodules.flow.winds import Grid, regrid
from taskzoo.io.images import write_image, write_pixels
from taskzoo.models.flow_output import FlowOutput

#: How many arrows go along a picture's longer side.
ARROWS = 32
#: The most cells of colour along that side.
CELLS = 1200
_MATPLOTLIB_LOCK = threading.Lock()  # it is not thread-safe


class FlowWriter(Writer):
    is_thread_safe = True

    def __init__(self, folder: OutputFolder, wind_conversion: str) -> None:
        super().__init__(folder)
        self.wind_conversion = wind_conversion

    def options_in_use(self, has_stills: bool, has_videos: bool) -> set[str]:
        return {"overlay", "output_format"} if self.folder.options.overlay else {"overlay"}

    def needed(self, batch: Any, prediction: Any) -> tuple[Any, Any]:
        unstaged = prediction._replace(stages=[]) if isinstance(prediction, FlowOutput) else prediction
        return batch._replace(first=None, second=None), unstaged

    def add(self, batch: FlowInput, prediction: Tensor | FlowOutput) -> None:
        output = prediction if isinstance(prediction, FlowOutput) else FlowOutput(prediction, stages=[])
        for index, name in enumerate(batch.name):
            flow = output.flow[index].cpu()
            maps = {kind: values[index].float().cpu() for kind, values in output.extras.items()}
            if batch.frame is None:
                self._write_flow(name, flow, maps)
            else:
                self._write_winds(batch, index, flow.numpy(), maps)

    def _write_flow(self, name: str, flow: Tensor, maps: Mapping[str, Tensor]) -> None:
        flo, picture = (output.format(name) for output in PHOTO_OUTPUTS)
        write_flo(self.folder.path(flo), np.dstack(list(flow.numpy())))
        if self.folder.options.overlay:
            write_image(self._picture_path(picture), with_key(flow_colours(flow), longest(flow)))
        for kind, values in maps.items():
            path = self.folder.path(CONFIDENCE_OUTPUTS[kind].format(name))
            if kind == "occlusion":
                write_image(path, values)
            else:
                write_pixels(path, values[0].numpy())  # as floats, which may exceed 1

    def _write_winds(self, batch: FlowInput, index: int, flow: Floats, maps: Mapping[str, Tensor]) -> None:
        assert batch.wind_scale is not None and batch.missing is not None
        frame = batch.frame[index]
        grid = frame.grid
        netcdf, picture = (output.format(batch.name[index]) for output in WIND_OUTPUTS)
        if grid.is_projected:
            # From the cells that the network saw, which `data.scale_input` resizes, to the file's.
            cells = np.divide(
                [grid.width - 1, grid.height - 1], np.subtract(flow.shape[:0:-1], 1), dtype=np.float32
            )
            flow = regrid(flow, grid) * cells[:, None, None]
            winds = geodesic_winds(
                frame.file, flow, grid, read_mapping(frame.file), float(batch.seconds[index])
            )
        else:
            winds = regrid(flow * batch.wind_scale[index].cpu().numpy(), grid)
        missing = batch.missing[index].cpu().numpy()
        winds[:, missing] = np.nan
        others = {
            kind: np.where(missing, np.nan, regrid(values[0].numpy(), grid)) for kind, values in maps.items()
        }
        conversion = "geodesic" if grid.is_projected else self.wind_conversion
        write_winds(self.folder.path(netcdf), winds, frame, conversion, others)
        if self.folder.options.overlay:
            # A projection's axes do not point east and north, so its arrows follow the flow.
            arrows = _along(flow, np.hypot(*winds)) if grid.is_projected else winds
            with _MATPLOTLIB_LOCK:
                draw_winds(self._picture_path(picture), arrows, grid)

    def _picture_path(self, usual: str) -> Path:
        return self.folder.path(self.folder.options.image_name(usual))


def _along(flow: Floats, speed: Floats) -> Floats:
    return np.asarray(flow / np.hypot(*flow).clip(min=1e-9) * speed, np.float32)


def draw_winds(path: Path, winds: Floats, grid: Grid) -> None:
    """Save a map of 2 x H x W winds: arrows over their speed, and grey where they are missing."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg  # slow to import, and only needed here
    from matplotlib.figure import Figure

    longer = max(grid.height, grid.width)
    cell = math.ceil(longer / CELLS)
    step = math.ceil(longer / ARROWS)
    latitudes = np.linspace(grid.south, grid.north, grid.height)
    longitudes = np.linspace(grid.west, grid.east, grid.width)
    figure = Figure(
        figsize=(9, 1 + 7 * min(1.0, max(0.25, grid.height / grid.width))), dpi=110, layout="constrained"
    )
    axes = figure.subplots()
    labels = ("projected x", "projected y") if grid.is_projected else ("degrees east", "degrees north")
    axes.set(xlabel=labels[0], ylabel=labels[1], facecolor="0.6")
    speed = np.hypot(*winds[:, ::cell, ::cell])
    extent = (grid.west, grid.east, grid.south, grid.north)
    image = axes.imshow(speed, "YlGnBu", origin="lower", extent=extent, aspect="auto", vmin=0)
    figure.colorbar(image, label="wind speed (m/s)")
    rows, columns = (slice(min(step, side) // 2, None, step) for side in grid[:2])
    east, north = np.ma.masked_invalid(winds[:, rows, columns])
    fastest = float(np.nanmax(speed, initial=1e-3))
    arrows = {"scale": fastest * ARROWS, "color": "black", "edgecolor": "white", "linewidth": 0.3}
    axes.quiver(longitudes[columns], latitudes[rows], east, north, pivot="middle", **arrows)  # type: ignore[arg-type]
    canvas: Any = FigureCanvasAgg(figure)
    canvas.draw()
    write_pixels(path, np.asarray(canvas.buffer_rgba())[..., :3])
