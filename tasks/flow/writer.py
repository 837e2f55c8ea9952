"""Writes flow as .flo files and PIV's vectors, and winds as NetCDF, with pictures and maps of confidence."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.datamodules.flow.batch import CONFIDENCE_OUTPUTS, PHOTO_OUTPUTS, WIND_OUTPUTS, Floats, FlowInput
from taskzoo.datamodules.flow.formats import write_flo
from taskzoo.datamodules.flow.netcdf.frames import read_mapping
from taskzoo.datamodules.flow.netcdf.projections import geodesic_winds
from taskzoo.datamodules.flow.netcdf.tracking import FEATURELESS, TRACKED, tracking_flags
from taskzoo.datamodules.flow.netcdf.writing import write_winds
from taskzoo.datamodules.flow.pictures import flow_colours, longest, with_key
from taskzoo.datamodules.flow.setups import Setup
from taskzoo.datamodules.flow.winds import regrid
from taskzoo.io.images import write_image, write_pixels
from taskzoo.models.flow_output import FlowOutput
from taskzoo.tasks.flow.plots import draw_winds
from taskzoo.tasks.flow.vectors import Record, VectorSettings, VectorWriter


class FlowWriter(Writer):
    is_thread_safe = True
    shared_files: tuple[str, ...]  # type: ignore[misc]  # the means, whose names depend on the inputs

    def __init__(
        self,
        folder: OutputFolder,
        wind_conversion: str,
        settings: VectorSettings | None = None,
        setups: Mapping[str, Setup] | None = None,
    ) -> None:
        super().__init__(folder)
        settings = settings or VectorSettings()
        self.wind_conversion = wind_conversion
        self.writes_flo = "flo" in settings.formats or not settings.formats
        self.vectors = VectorWriter(folder, settings, setups or {})
        self.shared_files = self.vectors.shared_files

    def options_in_use(self, has_stills: bool, has_videos: bool) -> set[str]:
        return {"overlay", "output_format"} if self.folder.options.overlay else {"overlay"}

    def needed(self, batch: Any, prediction: Any) -> tuple[Any, Any]:
        unstaged = prediction._replace(stages=[]) if isinstance(prediction, FlowOutput) else prediction
        needs_frames = batch.frame is not None or self.vectors.needs_frames
        return batch if needs_frames else batch._replace(first=None, second=None), unstaged

    def add(self, batch: FlowInput, prediction: Tensor | FlowOutput) -> list[Record | None] | None:
        output = prediction if isinstance(prediction, FlowOutput) else FlowOutput(prediction, stages=[])
        records = []
        for index in range(len(batch.name)):
            flow = output.flow[index].cpu().numpy()
            maps = {kind: values[index].float().cpu() for kind, values in output.extras.items()}
            if batch.frame is None:
                records.append(self._write_flow(batch, index, flow, maps))
            else:
                self._write_winds(batch, index, flow, maps)
        return records if any(records) else None

    def finish(self, records: list[Record]) -> None:
        self.vectors.finish(records)

    def _write_flow(
        self, batch: FlowInput, index: int, flow: Floats, maps: Mapping[str, Tensor]
    ) -> Record | None:
        name = batch.name[index]
        mask = self.vectors.mask_of(name)
        if self.writes_flo:
            flo, picture = (output.format(name) for output in PHOTO_OUTPUTS)
            known = torch.from_numpy(flow if mask is None else np.where(mask, np.nan, flow))
            write_flo(self.folder.path(flo), np.dstack(list(known.numpy())))
            if self.folder.options.overlay:
                write_image(self._picture_path(picture), with_key(flow_colours(known), longest(known)))
        for kind, values in maps.items():
            path = self.folder.path(CONFIDENCE_OUTPUTS[kind].format(name))
            if kind == "occlusion":
                write_image(path, values)
            else:
                write_pixels(path, values[0].numpy())  # as floats, which may exceed 1
        frames = None
        if self.vectors.needs_frames:
            frames = [images[index].float().mean(0).cpu().numpy() for images in (batch.first, batch.second)]
        return self.vectors.add(name, flow, mask, frames)

    def _write_winds(self, batch: FlowInput, index: int, flow: Floats, maps: Mapping[str, Tensor]) -> None:
        assert batch.wind_scale is not None and batch.missing is not None
        frame = batch.frame[index]
        grid = frame.grid
        seconds = float(batch.seconds[index])
        netcdf, picture = (output.format(batch.name[index]) for output in WIND_OUTPUTS)
        missing = batch.missing[index].cpu().numpy()
        first, second = (images[index, 0].cpu().numpy() for images in (batch.first, batch.second))
        flags = tracking_flags(first, second, flow, missing, grid)
        if grid.is_projected:
            # From the cells that the network saw, which `data.scale_input` resizes, to the file's.
            cells = np.divide(
                [grid.width - 1, grid.height - 1], np.subtract(flow.shape[:0:-1], 1), dtype=np.float32
            )
            flow = regrid(flow, grid) * cells[:, None, None]
            winds = geodesic_winds(frame.file, flow, grid, read_mapping(frame.file), seconds)
        else:
            winds = regrid(flow * batch.wind_scale[index].cpu().numpy(), grid)
        winds[:, missing | (flags == FEATURELESS)] = np.nan
        others = {
            kind: np.where(missing, np.nan, regrid(values[0].numpy(), grid)) for kind, values in maps.items()
        }
        conversion = "geodesic" if grid.is_projected else self.wind_conversion
        write_winds(self.folder.path(netcdf), winds, frame, conversion, seconds, others | {"flags": flags})
        if self.folder.options.overlay:
            # A projection's axes do not point east and north, so its arrows follow the flow.
            arrows = _along(flow, np.hypot(*winds)) if grid.is_projected else winds
            level = f" at {frame.traits.level}" if frame.traits.level else ""
            title = f"Winds from {frame.tracer}{level}, over {seconds / 60:.4g} minutes"
            draw_winds(self._picture_path(picture), np.where(flags == TRACKED, arrows, np.nan), grid, title)

    def _picture_path(self, usual: str) -> Path:
        return self.folder.path(self.folder.options.image_name(usual))


def _along(flow: Floats, speed: Floats) -> Floats:
    return np.asarray(flow / np.hypot(*flow).clip(min=1e-9) * speed, np.float32)
