"""Swin transformer blocks on N x H x W x C maps. Attribute names are the published checkpoints' keys."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# The authors use -100, whose exponential is a denormal number that slows many processors down.
MASKED = -1e4


def relative_positions(window: int) -> Tensor:
    """Return, for each pair of a window's tokens, its row in the bias table."""
    token = torch.arange(window * window)
    rows, columns = token // window, token % window
    return (rows[:, None] - rows + window - 1) * (2 * window - 1) + columns[:, None] - columns + window - 1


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


class WindowAttention(nn.Module):
    positions: Tensor

    def __init__(self, width: int, heads: int, window: int) -> None:
        super().__init__()
        self.heads = heads
        self.relative_position_bias_table = nn.Parameter(torch.empty((2 * window - 1) ** 2, heads))
        nn.init.trunc_normal_(self.relative_position_bias_table, std=0.02)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("positions", relative_positions(window).flatten(), persistent=False)

    def forward(self, windows: Tensor, mask: Tensor | None) -> Tensor:
        count, tokens, width = windows.shape
        qkv = self.qkv(windows).view(count, tokens, 3, self.heads, width // self.heads)
        bias = self.relative_position_bias_table.T.index_select(1, self.positions).view(-1, tokens, tokens)
        attend = _attend_fused if windows.is_cuda else _attend_by_matmul
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        mixed = attend(query, key, value, bias.to(qkv.dtype), mask)
        projected: Tensor = self.proj(mixed.transpose(1, 2).reshape(count, tokens, width))
        return projected


def _attend_by_matmul(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
    logits: Tensor = (query * query.shape[-1] ** -0.5) @ key.mT + bias
    if mask is not None:
        logits = (logits.unflatten(0, (-1, mask.shape[0])) + mask.to(logits.dtype)).flatten(0, 1)
    return logits.softmax(-1) @ value


def _attend_fused(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
    count, heads, tokens, depth = query.shape
    if mask is not None:  # one image's windows become heads, so that the batch shares one bias
        bias = (bias + mask.to(bias.dtype)).flatten(0, 1)
    # The fused kernels take head widths in multiples of 8; zeros change no logit.
    query, key, value = (
        functional.pad(part, (0, -depth % 8)).reshape(-1, bias.shape[0], tokens, depth + -depth % 8)
        for part in (query, key, value)
    )
    mixed = functional.scaled_dot_product_attention(query, key, value, bias[None], scale=depth**-0.5)
    return mixed[..., :depth].reshape(count, heads, tokens, depth)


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
