"""What inversion answers, and the files that `predict` makes of it."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from taskzoo.core.outputs import Writer
from taskzoo.core.pictures import panels
from taskzoo.datamodules.inversion import InversionBatch
from taskzoo.io.files import atomic_write
from taskzoo.io.images import write_image


class Reconstruction(NamedTuple):
    image: Tensor  # N x 3 x H x W, about -1..1 and not clamped
    codes: Tensor  # N x n_styles x style_dim; the baseline has none
    target: Tensor  # the image as the encoder saw it


def side_by_side(result: Reconstruction, index: int) -> Tensor:
    return panels({"input": (result.target[index] + 1) / 2, "reconstruction": (result.image[index] + 1) / 2})


class InversionWriter(Writer):
    def add(self, batch: InversionBatch, prediction: Reconstruction) -> None:
        for index, name in enumerate(batch.name):
            image = self.folder.path(f"{name}.png")
            codes = self.folder.path(f"{name}.npy")
            preview = self.folder.path(f"previews/{name}.png")
            write_image(image, (prediction.image[index].clamp(-1, 1) + 1) / 2)
            with atomic_write(codes, durable=False) as partial:
                np.save(partial, prediction.codes[index].float().cpu().numpy())
            write_image(preview, side_by_side(prediction, index))
