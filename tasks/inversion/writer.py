"""What inversion answers, and the files that `predict` makes of it."""

import io
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional

from taskzoo.core.outputs import Writer
from taskzoo.core.pictures import panels
from taskzoo.datamodules.inversion import OUTPUTS, InversionBatch, InversionInput
from taskzoo.io.files import atomic_write
from taskzoo.io.images import Appearance, write_image


class Reconstruction(NamedTuple):
    image: Tensor  # N x 3 x H x W, about -1..1 and not clamped
    codes: Tensor  # N x n_styles x style_dim; the baseline has none
    target: Tensor  # the image as the encoder saw it


def side_by_side(result: Reconstruction, index: int) -> Tensor:
    return panels({"input": (result.target[index] + 1) / 2, "reconstruction": (result.image[index] + 1) / 2})


class InversionWriter(Writer):
    def add(self, batch: InversionInput | InversionBatch, prediction: Reconstruction) -> None:
        for index, name in enumerate(batch.name):
            image_path, codes_path, preview_path = (self.folder.path(each.format(name)) for each in OUTPUTS)
            image = (prediction.image[index].clamp(-1, 1) + 1) / 2
            alpha, appearance = _kept_from_input(batch, index, image)
            write_image(image_path, image, alpha=alpha, appearance=appearance)
            codes = io.BytesIO()  # NumPy overlooks a full disk when it writes a small file itself
            np.save(codes, prediction.codes[index].float().cpu().numpy())
            with atomic_write(codes_path, durable=False) as partial:
                partial.write_bytes(codes.getvalue())
            write_image(
                preview_path, side_by_side(prediction, index), appearance=appearance._replace(dpi=None)
            )


def _kept_from_input(
    batch: InversionInput | InversionBatch, index: int, image: Tensor
) -> tuple[Tensor | None, Appearance]:
    """Return an input's transparency and appearance at the size of `image`, which may be the generator's."""
    if not isinstance(batch, InversionInput):
        return None, Appearance()
    alpha = batch.alpha[index]
    if alpha is not None:
        alpha = functional.interpolate(alpha[None], image.shape[1:], mode="bilinear", antialias=True)[0]
    zoom = image.shape[2] / batch.image.shape[3]
    return alpha, batch.appearance[index].scaled(zoom, zoom)
