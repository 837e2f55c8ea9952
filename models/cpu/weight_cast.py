"""Casts a convolution's weights for autocast and makes them channels-last, in one operation.

Left to autocast, oneDNN and autograd, each step would pass over the weights five times instead of three.
"""

from typing import Any

import torch
from torch import Tensor, nn


def cast_weight(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """Return `conv.weight`, ready to be convolved with `x`."""
    if not applies(conv, x):
        return conv.weight
    weight: Tensor = _CastToChannelsLast.apply(conv.weight)
    return weight


def applies(conv: nn.Conv2d, x: Tensor) -> bool:
    return (
        x.is_cpu
        and torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
        and conv.kernel_size != (1, 1)
        and conv.weight.dtype == torch.float32
        and x.is_contiguous(memory_format=torch.channels_last)
    )


class _CastToChannelsLast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.to(torch.get_autocast_dtype("cpu")).contiguous(memory_format=torch.channels_last)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.to(torch.float32, memory_format=torch.contiguous_format)
