"""Writes samples, a grid of the first ones, and the class that each was asked to show."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.datamodules.diffusion.batch import EditRequest, SampleRequest
from taskzoo.io.images import Appearance, write_image
from taskzoo.io.text import write_csv
from taskzoo.tasks.diffusion.pictures import sample_grid

GRID_IMAGES = 100


class Generated(NamedTuple):
    image: Tensor  # B x C x H x W in 0..1
    class_name: list[str] | None


class SampleWriter(Writer):
    shared_files: ClassVar[tuple[str, ...]] = ("previews/grid.png",)
    is_thread_safe = True

    def __init__(self, folder: OutputFolder, period: int = 0) -> None:
        super().__init__(folder)
        self.period = period

    def options_in_use(self, has_stills: bool, has_videos: bool) -> set[str]:
        return {"output_format"}

    def add(
        self, batch: SampleRequest | EditRequest, prediction: Generated
    ) -> list[tuple[str, str | None, Tensor | None]]:
        records = []
        for index, (name, number) in enumerate(zip(batch.name, batch.number.tolist(), strict=True)):
            image = prediction.image[index].cpu()
            is_deep, appearance = False, Appearance()
            if isinstance(batch, EditRequest) and batch.appearance:
                is_deep, appearance = batch.is_deep[index], batch.appearance[index]
            file = self.folder.options.image_name(name + appearance.usual_suffix)
            write_image(
                self.folder.path(file), image, np.uint16 if is_deep else np.uint8, appearance=appearance
            )
            class_name = prediction.class_name[index] if prediction.class_name else None
            records.append((file, class_name, image.clone() if number < GRID_IMAGES else None))
        return records

    def finish(self, records: list[Any]) -> None:
        images = [image for _, _, image in records if image is not None]
        if images:  # the first inputs may all have been skipped
            write_image(self.folder.path("previews/grid.png"), sample_grid(images, self.period))


class LabelledSampleWriter(SampleWriter):
    shared_files = ("previews/grid.png", "classes.csv")

    def finish(self, records: list[Any]) -> None:
        super().finish(records)
        write_csv(self.folder.path("classes.csv"), ("file", "class"), [record[:2] for record in records])
