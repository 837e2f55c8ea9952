"""A video's frames leave the loader as bytes, and are framed on the device. Decoding is then all that it does."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.core.data.packed import to_unit
from taskzoo.datamodules.keypoints.batch import KeypointInput
from taskzoo.datamodules.keypoints.geometry import Size
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.datamodules.keypoints.views import fit_into


class PackedFrames(NamedTuple):
    """A `KeypointInput` of whole frames, which are only scaled and shifted."""

    name: Any
    seed: Any
    pixels: Tensor  # N x (1 or 3 frames) x H x W x C in 8 bits; a missing neighbour is black
    to_source: Tensor
    frame_size: Tensor
    spacing: Tensor
    file: Any
    origin: Any
    regions: Any
    view: Any  # N times the same matrix and size, since they follow from the frames' size

    def unpack(self) -> KeypointInput:
        matrix, size = self.view[0]
        frames = self.pixels.flatten(0, 1)
        place = _padded if matrix[0, 0] == 1 and not (matrix % 1).any() else _fitted
        image = place(frames, matrix, size).expand(-1, 3, -1, -1).contiguous().view(len(self.name), -1, *size)
        fields: list[Any] = [self.name, self.seed, image, *self[3:-1]]
        return KeypointInput(*fields)


def _padded(frames: Tensor, matrix: Array, size: Size) -> Tensor:
    left, top = map(int, matrix[:2, 2])
    margins = (left, size[1] - left - frames.shape[2], top, size[0] - top - frames.shape[1])
    return to_unit(functional.pad(frames.permute(0, 3, 1, 2), margins).contiguous()).sub_(0.5)


def _fitted(frames: Tensor, matrix: Array, size: Size) -> Tensor:
    if frames.is_cpu:  # where OpenCV is several times as fast
        image = np.empty((len(frames), 3, *size), np.float32)
        for channels, pixels in zip(image, frames.numpy(), strict=True):
            fit_into(channels, pixels, matrix)
        return torch.from_numpy(image)
    rows, columns = (
        (torch.arange(side, device=frames.device) + 0.5 - shift) * (2 / matrix[0, 0] / own) - 1
        for side, shift, own in zip(size, matrix[1::-1, 2], frames.shape[1:3], strict=True)
    )
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), 2).expand(len(frames), -1, -1, -1)
    return functional.grid_sample(to_unit(frames.permute(0, 3, 1, 2)), grid, align_corners=False).sub_(0.5)
