"""Writes samples, a grid of the first ones, and the class or prompt that each was asked to show."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.datamodules.diffusion.batch import EditRequest, SampleRequest
from taskzoo.io.images import Appearance, write_image
from taskzoo.io.text import write_csv
from taskzoo.tasks.diffusion.pictures import sample_grid

if TYPE_CHECKING:
    from taskzoo.tasks.diffusion.conditions import Condition

log = logging.getLogger(__name__)

GRID_IMAGES = 100


class Generated(NamedTuple):
    image: Tensor  # B x C x H x W in 0..1
    words: Sequence[str]  # B: the class or prompt


class SampleWriter(Writer):
    shared_files: tuple[str, ...]  # type: ignore[misc]  # they follow the condition
    is_thread_safe = True

    def __init__(self, folder: OutputFolder, condition: "Condition") -> None:
        super().__init__(folder)
        self.condition = condition
        self.shared_files = ("previews/grid.png", *filter(None, [condition.table]))

    def options_in_use(self, has_stills: bool, has_videos: bool) -> set[str]:
        return {"output_format"}

    def add(
        self, batch: SampleRequest | EditRequest, prediction: Generated
    ) -> list[tuple[str, str, Tensor | None]]:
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
            records.append((file, prediction.words[index], image.clone() if number < GRID_IMAGES else None))
        return records

    def finish(self, records: list[Any]) -> None:
        images = [image for _, _, image in records if image is not None]
        if images:  # the first inputs may all have been skipped
            picture = sample_grid(images, self.condition.turns, self.condition.noun)
            write_image(self.folder.path("previews/grid.png"), picture)
        if self.condition.table:
            rows = [record[:2] for record in records]
            write_csv(self.folder.path(self.condition.table), ("file", self.condition.noun), rows)
            if not self.condition.turns:
                log.warning(
                    "No %s was asked for, so the images follow none. Add %s.",
                    self.condition.noun,
                    self.condition.key,
                )
