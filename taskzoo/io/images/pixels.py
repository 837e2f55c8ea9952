"""Converts pixels between grey and colour, and between arrays in a file's depth and tensors in 0..1."""

from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from taskzoo.errors import UserError

cv2.setNumThreads(0)  # loader workers are the parallelism, and OpenCV's pool can hang after a fork

Pixels = NDArray[Any]

UINT8 = np.dtype(np.uint8)
UINT16 = np.dtype(np.uint16)
FLOAT32 = np.dtype(np.float32)
LUMA = (0.299, 0.587, 0.114)  # BT.601
_BLOCK_VALUES = 2**22


def white(dtype: Any) -> int:
    """Return the value that stands for 1 in pixels of `dtype`."""
    return int(np.iinfo(dtype).max) if np.dtype(dtype).kind == "u" else 1


def with_channels(pixels: Pixels, channels: int) -> Pixels:
    """Convert H x W x (1 or 3) pixels to 1 or 3 channels in the same depth."""
    if channels not in (1, 3):
        raise UserError(f"Images are read as 1 channel (grey) or 3 (RGB), not {channels}.")
    if pixels.shape[2] == channels:
        return pixels
    if channels == 3:
        return np.repeat(pixels, 3, axis=2)
    return cv2.cvtColor(np.ascontiguousarray(pixels), cv2.COLOR_RGB2GRAY)[..., None]


def to_tensor(pixels: Pixels) -> Tensor:
    """Return H x W x C (or H x W) pixels as a new C x H x W float32 tensor in 0..1."""
    planes = pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)
    values = np.empty(planes.shape, np.float32)
    np.divide(planes, np.float32(white(pixels.dtype)), out=values, casting="unsafe")
    return torch.from_numpy(values)


def from_tensor(image: Tensor, dtype: DTypeLike = np.uint8) -> Pixels:
    """Return C x H x W (or H x W) in 0..1 as H x W x C (or H x W) of `dtype`, clamped and rounded."""
    source = image.detach().permute(1, 2, 0) if image.ndim == 3 else image.detach()
    pixels = np.empty(source.shape, dtype)
    step = max(1, _BLOCK_VALUES // max(1, source[:1].numel()))  # a whole float copy could be gigabytes
    for top in range(0, len(source), step):
        values = source[top : top + step].float().nan_to_num().clamp_(0, 1)
        if pixels.dtype.kind == "u":
            values.mul_(white(dtype)).round_()
        pixels[top : top + step] = values.cpu().numpy()
    return pixels
