"""A network input as it leaves the loader: the bytes that it shows, and the changes that the device makes to them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from taskzoo.datamodules.keypoints import geometry
from taskzoo.datamodules.keypoints.augmentation import Degradation
from taskzoo.datamodules.keypoints.batch import KeypointBatch
from taskzoo.datamodules.keypoints.geometry import Size, Window, window_of
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.datamodules.keypoints.scenes import Scene
from taskzoo.io.images import Pixels
from taskzoo.io.images.pixels import white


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


def network_input(frames: Sequence[Pixels | None], matrix: Array, size: Size, gamma: float = 1) -> Tensor:
    """Warp each frame into three channels in -0.5..0.5. A missing one is black."""
    view = view_of(frames, matrix, size, gamma)
    return view.draw_into(torch.empty(view.shape))


def must_average(matrix: Array) -> bool:
    """Whether a view shrinks so much that bilinear sampling alone would skip pixels."""
    return bool(matrix[0, 0] <= 0.5)


def fitted_input(frames: Sequence[Pixels | None], matrix: Array, size: Size) -> Tensor:
    """Do `network_input` for whole frames that are scaled to fit, at a video decoder's pace.

    It differs by rounding, which before OpenCV 5 is to 1/32 px, so training does not use it.
    """
    if must_average(matrix):
        return network_input(frames, matrix, size)
    image = np.empty((len(frames), 3, *size), np.float32)
    for channels, pixels in zip(image, frames, strict=True):
        fit_into(channels, np.zeros((1, 1, 1), np.uint8) if pixels is None else pixels, matrix)
    return torch.from_numpy(image).flatten(0, 1)


def fit_into(channels: Pixels, pixels: Pixels, matrix: Array) -> None:
    """Fill 3 x height x width `channels` with one frame of `fitted_input`."""
    of_centres = (geometry.translation(-0.5, -0.5) @ matrix @ geometry.translation(0.5, 0.5))[:2]
    warped = cv2.warpAffine(pixels.astype(np.float32), of_centres, channels.shape[:0:-1])
    cv2.addWeighted(warped, 1 / white(pixels.dtype), warped, 0, -0.5, warped)
    cv2.split(warped, list(channels[: pixels.shape[2]]))
    channels[pixels.shape[2] :] = channels[0]  # grey is shown three times


class FrameCanvas:
    """The `Canvas` of frames that `matrix` only shifts by whole pixels.

    It is no dataclass, as Lightning would search one for tensors.
    """

    def __init__(self, frames: Sequence[Pixels | None], matrix: Array, size: Size) -> None:
        self.frames = frames
        self.shift_x, self.shift_y = map(int, matrix[:2, 2])
        self.shape = size

    def window(self, rows: slice, columns: slice) -> Tensor:
        x = columns.start - self.shift_x
        y = rows.start - self.shift_y
        size = (rows.stop - rows.start, columns.stop - columns.start)
        # Frames that are cut at the window's corner are only padded, and not resampled.
        cut = [None if pixels is None else pixels[max(y, 0) :, max(x, 0) :] for pixels in self.frames]
        return network_input(cut, geometry.translation(max(-x, 0), max(-y, 0)), size)


def view_fields(scene: Scene, matrix: Array) -> tuple[Tensor, Tensor, Tensor]:
    """A sample's `to_source`, `frame_size` and `spacing`."""
    to_source = torch.from_numpy(np.linalg.inv(matrix)[:2]).float()
    return to_source, torch.tensor(scene.size[::-1], dtype=torch.float32), torch.tensor(scene.spacing)
