"""Frozen 3 x 3 convolutions with a quarter of the multiplications: F(4 x 4, 3 x 3) of Lavin and Gray (2016).

cuDNN does this by itself on a GPU. PyTorch's CPU kernels do not. It rounds a little more than a plain
convolution, so it serves only passes that take gradients, and never the pictures that are scored or saved.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

TILE = 4  # the side of the outputs that are computed together
WINDOW = 6  # the side of the inputs that they read
#: Below these the transforms cost more than they save.
LEAST_CHANNELS = 128
LEAST_SIDE = 32
TILES_AT_ONCE = 256  # few enough that their transforms stay in the cache

_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_KERNEL_TIMES_24 = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]


def conv3x3(features: Tensor, weight: Tensor) -> Tensor:
    """Return `conv2d(features, weight, padding=1)`."""
    if applies(features, weight):
        result: Tensor = FrozenConv.apply(features, weight)
        return result
    return functional.conv2d(features, weight, padding=1)


def applies(features: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling() or not features.is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    height, width = features.shape[2:]
    large = min(weight.shape[:2]) >= LEAST_CHANNELS and min(height, width) >= LEAST_SIDE
    fits = features.dtype == torch.float32 and height % TILE == width % TILE == 0
    return large and fits and features.requires_grad and not weight.requires_grad


class FrozenConv(torch.autograd.Function):
    """The gradient is the same convolution with the kernel turned round, so no activation is kept."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return _convolve(features, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (weight,) = ctx.saved_tensors
        return FrozenConv.apply(gradients[0], weight.transpose(0, 1).flip(2, 3)), None


def _along_both_axes(rows: list[list[int]]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float32)
    return torch.kron(matrix, matrix)


def _convolve(features: Tensor, weight: Tensor) -> Tensor:
    count, inputs, height, width = features.shape
    outputs = len(weight)
    to_spectrum = _along_both_axes(_INPUT)
    to_pixels = _along_both_axes(_OUTPUT)
    kernel = _along_both_axes(_KERNEL_TIMES_24) / 24**2 @ weight.reshape(-1, 9).T
    kernel = kernel.view(-1, outputs, inputs).mT
    padded = functional.pad(features.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    windows = padded.unfold(1, WINDOW, TILE).unfold(2, WINDOW, TILE).permute(0, 4, 5, 1, 2, 3)
    result = torch.empty(
        count, outputs, height, width, dtype=features.dtype, memory_format=torch.channels_last
    )
    tiles = result.permute(0, 2, 3, 1).view(count, height // TILE, TILE, -1, TILE, outputs)
    tiles = tiles.permute(0, 2, 4, 1, 3, 5)  # like the windows: sample, place in the tile, tile, channel
    rows = max(1, TILES_AT_ONCE * TILE // width)
    for sample in range(count):
        for top in range(0, height // TILE, rows):
            spectrum = to_spectrum @ windows[sample, :, :, top : top + rows].reshape(WINDOW**2, -1)
            mixed = spectrum.view(WINDOW**2, -1, inputs) @ kernel
            strip = tiles[sample, :, :, top : top + rows]
            strip.copy_((to_pixels @ mixed.flatten(1)).view(strip.shape))
    return result
