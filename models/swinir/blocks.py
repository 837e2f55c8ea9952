"""Swin transformer blocks on N x H x W x C maps. Attribute names are the published checkpoints' keys."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.models.convolution import SLOW_WEIGHT_GRADIENT
from taskzoo.models.swinir.attention import WindowAttention
from taskzoo.models.swinir.windows import Windows


def _linear(layer: nn.Linear, tokens: Tensor) -> Tensor:
    """In float32 on a CPU, oneDNN's 1 x 1 convolution is quicker than BLAS at these widths."""
    if (
        not tokens.is_cpu
        or SLOW_WEIGHT_GRADIENT
        or torch.is_autocast_enabled("cpu")
        or torch.compiler.is_compiling()
    ):
        return functional.linear(tokens, layer.weight, layer.bias)
    return torch.conv2d(tokens.permute(0, 3, 1, 2), layer.weight[:, :, None, None], layer.bias).permute(
        0, 2, 3, 1
    )


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return _linear(self.fc2, functional.gelu(_linear(self.fc1, tokens)))


class SwinBlock(nn.Module):
    def __init__(self, width: int, heads: int, window: int, mlp_ratio: float) -> None:
        super().__init__()
        self.window = window
        self.norm1, self.attn = nn.LayerNorm(width), WindowAttention(width, heads, window)
        self.norm2, self.mlp = nn.LayerNorm(width), Mlp(width, round(width * mlp_ratio))

    def forward(self, tokens: Tensor, windows: Windows, keep: Tensor | None) -> Tensor:
        """`keep` scales each sample's two branches for stochastic depth: 2 x N x 1 x 1 x 1."""
        branch = windows.split(self.norm1(tokens)).view(-1, self.window**2, tokens.shape[3])
        branch = windows.join(self.attn(branch, windows.mask)).view(tokens.shape)
        tokens = tokens + branch if keep is None else tokens.addcmul(branch, keep[0])
        branch = self.mlp(self.norm2(tokens))
        return tokens + branch if keep is None else tokens.addcmul(branch, keep[1])
