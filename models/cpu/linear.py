"""A linear layer as a 1 x 1 convolution, which oneDNN runs quicker than BLAS at SwinIR's widths."""

import torch
from torch import Tensor, nn

from taskzoo.models.cpu.processor import SLOW_WEIGHT_GRADIENT


def linear(layer: nn.Linear, tokens: Tensor) -> Tensor:
    """Return `layer(tokens)` for N x H x W x C `tokens`."""
    if not applies(tokens):
        output: Tensor = layer(tokens)
        return output
    kernel = layer.weight[:, :, None, None]
    return torch.conv2d(tokens.permute(0, 3, 1, 2), kernel, layer.bias).permute(0, 2, 3, 1)


def applies(tokens: Tensor) -> bool:
    return (
        tokens.is_cpu
        and not SLOW_WEIGHT_GRADIENT
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
    )
