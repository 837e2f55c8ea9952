"""The one mapping from source pixels to the network's input: a 3 x 3 matrix acting on (x, y, 1).

Sizes are (height, width). Heatmap cell (row, column) at stride s sits at input position (s column, s row).
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from taskzoo.core.data.packed import to_unit
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.io.images import to_tensor

Size = tuple[int, int]
SIZE_MULTIPLE = 32
STRIP_PIXELS = 2**21


class Distortion(NamedTuple):
    """One draw of the affine augmentation. Shifts are fractions of half the crop."""

    shift_y: float = 0.0
    shift_x: float = 0.0
    scale_y: float = 1.0
    scale_x: float = 1.0
    rotation_deg: float = 0.0
    shear_deg: float = 0.0
    mirrored: bool = False


def translation(x: float, y: float) -> Array:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], dtype=float)


def scaling(x: float, y: float) -> Array:
    return np.diag([x, y, 1.0])


def transform(matrix: NDArray[Any], points: Array) -> Array:
    """Apply a 3 x 3 or 2 x 3 matrix to points whose last axis is (x, y)."""
    return np.asarray(points @ matrix[:2, :2].T + matrix[:2, 2])


def padded_size(frame: Size, least: Size) -> Size:
    """The smallest input that holds the whole frame and is at least `least`."""
    height, width = (math.ceil(side / SIZE_MULTIPLE) * SIZE_MULTIPLE for side in frame)
    return max(height, least[0]), max(width, least[1])


def place_frame(frame: Size, crop: Size, rng: np.random.Generator | None = None) -> Array:
    """Centre a frame in the crop by whole pixels. With `rng`, a larger frame is cropped anywhere."""

    def shift(side: int, room: int) -> int:
        if side <= room:
            return (room - side) // 2
        return -((side - room) // 2 if rng is None else int(rng.integers(side - room + 1)))

    return translation(shift(frame[1], crop[1]), shift(frame[0], crop[0]))


def place_box(box: Array, crop: Size, padding: float) -> Array:
    """Scale a box (x, y, width, height), grown by the factor `padding`, to fit the crop's middle."""
    x, y, width, height = box.tolist()
    zoom = min(crop[1] / width, crop[0] / height) / padding
    left = crop[1] / 2 - zoom * (x + width / 2)
    top = crop[0] / 2 - zoom * (y + height / 2)
    return np.array([[zoom, 0, left], [0, zoom, top], [0, 0, 1]])


def distort(crop: Size, output: Size, draw: Distortion) -> Array:
    """Map the crop to the network's input. It works in pixels, so a rotation does not skew an oblong crop."""
    turn = math.radians(draw.rotation_deg)
    lean = math.radians(draw.shear_deg)
    rotate = np.array([[math.cos(turn), math.sin(turn), 0], [-math.sin(turn), math.cos(turn), 0], [0, 0, 1]])
    shear = np.array([[math.cos(lean), 0, 0], [-math.sin(lean), 1, 0], [0, 0, 1]])
    scale = scaling(-draw.scale_x if draw.mirrored else draw.scale_x, draw.scale_y)
    centre = translation((draw.shift_x - 1) * crop[1] / 2, (draw.shift_y - 1) * crop[0] / 2)
    matrix: Array = translation(output[1] / 2, output[0] / 2) @ shear @ scale @ rotate @ centre
    return matrix


class Window(NamedTuple):
    """The part of an image that a warp reads. It is padded by `margins`, or else resampled at `grid`."""

    pixels: Tensor  # h x w x C, in any depth
    margins: Sequence[int] = ()
    step: int = 1  # squares of this side are averaged first
    #: The terms of `grid_sample`'s grid that each row adds, and then those of each column.
    grid: Tensor | None = None
    height: int = 0

    def warped(self) -> Tensor:
        """Return C x height x width in 0..1, black outside the image, on the device of `pixels`."""
        image = to_unit(self.pixels).permute(2, 0, 1)
        if self.grid is None:
            return functional.pad(image, self.margins)
        if self.step > 1:
            image = functional.avg_pool2d(image, self.step, ceil_mode=True)
        grid = self.grid[: self.height, None] + self.grid[self.height :]
        return functional.grid_sample(image[None], grid[None], align_corners=False)[0]


def window_of(pixels: NDArray[Any], matrix: Array, size: Size) -> Window | None:
    """Prepare to resample H x W x C `pixels` bilinearly into `size`. None means that nothing of them is seen."""
    inverse = np.linalg.inv(matrix)
    # Plain bilinear sampling skips pixels once it shrinks by two or more, so average those first.
    step = max(1, int(np.linalg.svd(inverse[:2, :2], compute_uv=False)[-1]))
    corners = transform(inverse, np.array([[0, 0], [size[1], 0], [0, size[0]], [size[1], size[0]]]))
    left, top = np.maximum(np.floor(corners.min(0)) - step, 0).astype(int)
    right, bottom = np.maximum(np.ceil(corners.max(0)) + step, 0).astype(int)
    seen = pixels[top:bottom, left:right]
    if seen.size == 0:
        return None
    height, width, _ = seen.shape
    inverse = translation(-left, -top) @ inverse
    x, y = (int(offset) for offset in inverse[:2, 2])
    if np.array_equal(inverse, translation(x, y)) and x <= 0 and y <= 0:
        return Window(torch.from_numpy(seen.copy()), (-x, size[1] + x - width, -y, size[0] + y - height))
    to_grid = scaling(2 / step / math.ceil(width / step), 2 / step / math.ceil(height / step))
    across, down, origin = (translation(-1, -1) @ to_grid @ inverse)[:2].T.astype(np.float32)
    rows, columns = (np.arange(0.5, side, dtype=np.float32)[:, None] for side in size)
    grid = torch.from_numpy(np.concatenate([rows * down + origin, columns * across]))
    if step > 1 and height * width > STRIP_PIXELS:
        return Window(_shrunk(seen, step).permute(1, 2, 0), grid=grid, height=size[0])
    return Window(torch.from_numpy(seen.copy()), step=step, grid=grid, height=size[0])


def _shrunk(pixels: NDArray[Any], step: int) -> Tensor:
    """Average squares of `step` pixels, in strips, so that a large image is never held in float32."""
    height = step * max(1, STRIP_PIXELS // (step * pixels.shape[1]))
    strips = (to_tensor(pixels[top : top + height]) for top in range(0, len(pixels), height))
    return torch.cat([functional.avg_pool2d(strip, step, ceil_mode=True) for strip in strips], 1)
