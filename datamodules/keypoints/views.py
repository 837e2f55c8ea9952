"""A network input as it leaves the loader: the bytes that it shows, and the changes that the device makes to them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from taskzoo.datamodules.keypoints.augmentation import Degradation
from taskzoo.datamodules.keypoints.batch import KeypointBatch
from taskzoo.datamodules.keypoints.geometry import Size, Window, window_of
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.io.images import Pixels


class View(NamedTuple):
    """One sample's frames, each warped into three channels in -0.5..0.5."""

    windows: Sequence[Window | None]  # None is black
    shape: tuple[int, int, int]
    gamma: float = 1
    degradation: Degradation | None = None

    def draw_into(self, image: Tensor) -> Tensor:
        for channels, window in zip(image.split(3), self.windows, strict=True):
            if window is None:
                channels.fill_(-0.5)
            else:
                warped = window.warped().clamp_(0, 1)
                warped = warped if self.gamma == 1 else warped.pow_(self.gamma)
                torch.sub(warped.expand_as(channels), 0.5, out=channels)
        return image if self.degradation is None else self.degradation.apply(image)


def view_of(frames: Sequence[Pixels | None], matrix: Array, size: Size, gamma: float = 1) -> View:
    windows = [None if pixels is None else window_of(pixels, matrix, size) for pixels in frames]
    return View(windows, (3 * len(frames), *size), gamma)


class PackedViews(KeypointBatch):
    """Its images are a `View` for each sample. They are drawn one by one, as their windows differ in size."""

    def unpack(self) -> KeypointBatch:
        centre_image = None if self.centre_image is None else self._drawn(self.centre_image)
        return KeypointBatch(*self)._replace(image=self._drawn(self.image), centre_image=centre_image)

    def _drawn(self, views: Any) -> Tensor:
        images = torch.empty(len(views), *views[0].shape, device=self.to_source.device)
        for view, image in zip(views, images, strict=True):
            view.draw_into(image)
        return images
