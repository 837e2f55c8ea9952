"""Swin transformer blocks on N x H x W x C maps. Attribute names are the published checkpoints' keys."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.models.swinir.attention import WindowAttention

# The authors use -100, whose exponential is a denormal number that slows many processors down.
MASKED = -1e4


def shift_mask(height: int, width: int, window: int, device: torch.device) -> Tensor:
    """Return windows x 1 x tokens x tokens logits that part what rolling the map has brought together."""
    wrapped_rows = torch.arange(height, device=device) >= height - window // 2
    wrapped_columns = torch.arange(width, device=device) >= width - window // 2
    regions = 2 * wrapped_rows[:, None].int() + wrapped_columns.int()
    regions = to_windows(regions[None, :, :, None], window)
    return ((regions != regions.mT) * MASKED)[:, None]


def to_windows(tokens: Tensor, window: int) -> Tensor:
    batch, height, width, channels = tokens.shape
    tiles = tokens.reshape(batch, height // window, window, width // window, window, channels)
    return tiles.transpose(2, 3).reshape(-1, window * window, channels)


def from_windows(windows: Tensor, height: int, width: int, window: int) -> Tensor:
    tiles = windows.reshape(-1, height // window, width // window, window, window, windows.shape[-1])
    return tiles.transpose(2, 3).reshape(-1, height, width, windows.shape[-1])


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, tokens: Tensor) -> Tensor:
        output: Tensor = self.fc2(functional.gelu(self.fc1(tokens)))
        return output


class SwinBlock(nn.Module):
    def __init__(self, width: int, heads: int, window: int, mlp_ratio: float, shifted: bool) -> None:
        super().__init__()
        self.window, self.shift = window, window // 2 if shifted else 0
        self.norm1, self.attn = nn.LayerNorm(width), WindowAttention(width, heads, window)
        self.norm2, self.mlp = nn.LayerNorm(width), Mlp(width, round(width * mlp_ratio))

    def forward(self, tokens: Tensor, mask: Tensor, keep: Tensor | None) -> Tensor:
        """`keep` scales each sample's two branches for stochastic depth: 2 x N x 1 x 1 x 1."""
        height, width = tokens.shape[1:3]
        branch = self.norm1(tokens)
        if self.shift:
            branch = branch.roll((-self.shift, -self.shift), (1, 2))
        branch = self.attn(to_windows(branch, self.window), mask if self.shift else None)
        branch = from_windows(branch, height, width, self.window)
        if self.shift:
            branch = branch.roll((self.shift, self.shift), (1, 2))
        tokens = tokens + branch if keep is None else tokens.addcmul(branch, keep[0])
        branch = self.mlp(self.norm2(tokens))
        return tokens + branch if keep is None else tokens.addcmul(branch, keep[1])
