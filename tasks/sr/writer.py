"""Writes enlarged images with the depth, channels, profile and print size of their inputs."""

from typing import NamedTuple

from torch import Tensor

from taskzoo.core.outputs import Writer
from taskzoo.datamodules.sr import UpscaleBatch
from taskzoo.io.images import write_pixels


class Upscaled(NamedTuple):
    """Enlarged images in their inputs' depth: uint8, uint16, or float32 in 0..1."""

    image: Tensor  # N x C x H x W
    alpha: Tensor | None  # N x 1 x H x W


class UpscaledWriter(Writer):
    def add(self, batch: UpscaleBatch, prediction: Upscaled) -> None:
        for index, (name, suffix) in enumerate(zip(batch.name, batch.suffix, strict=True)):
            pixels = prediction.image[index].permute(1, 2, 0).numpy()
            alpha = None if prediction.alpha is None else prediction.alpha[index, 0].numpy()
            appearance = batch.appearance[index] if batch.appearance else None
            write_pixels(self.folder.path(name + suffix), pixels, alpha, appearance)
