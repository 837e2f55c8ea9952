"""Writes samples, and a grid of the first ones."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.pictures import fit, grid
from taskzoo.datamodules.gan import SampleRequest
from taskzoo.io.images import write_image

GRID = "previews/grid.png"
ROWS = COLUMNS = 8


def sample_grid(images: Sequence[Tensor], columns: int = COLUMNS) -> Tensor:
    return grid([fit(image, least=64, most=256) for image in images], columns)


class SampleWriter(Writer):
    """Each row of the grid is one interpolation of `steps` images, if those are few enough."""

    shared_files = (GRID,)
    is_thread_safe = True

    def __init__(self, folder: OutputFolder, steps: int) -> None:
        super().__init__(folder)
        self.columns = steps if 1 < steps <= 2 * COLUMNS else COLUMNS

    def options_in_use(self, has_stills: bool, has_videos: bool) -> set[str]:
        return {"output_format"}

    def add(self, batch: SampleRequest, prediction: Tensor) -> list[Tensor | None]:
        tiles: list[Tensor | None] = []
        for name, number, image in zip(batch.name, batch.number.tolist(), prediction, strict=True):
            write_image(self.folder.path(self.folder.options.image_name(f"{name}.png")), image)
            tiles.append(fit(image, least=1, most=128) if number < ROWS * self.columns else None)
        return tiles

    def finish(self, records: list[Any]) -> None:
        tiles = [tile for tile in records if tile is not None]
        write_image(self.folder.path(GRID), sample_grid(tiles, self.columns))
