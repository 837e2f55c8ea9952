"""Attention within windows, with a learned bias for each relative position."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.models.attention import fused_attention
from taskzoo.models.cpu import bias_lookup, window_attention
from taskzoo.models.cuda import window_attention as by_triton
from taskzoo.models.cuda.launching import may_launch


def relative_positions(window: int) -> Tensor:
    """Return, for each pair of a window's tokens, its row in the bias table."""
    token = torch.arange(window * window)
    rows = token // window
    columns = token % window
    return (rows[:, None] - rows + window - 1) * (2 * window - 1) + columns[:, None] - columns + window - 1


class WindowAttention(nn.Module):
    """Takes windows x tokens x channels, and the mask of one image's windows if they are shifted."""

    positions: Tensor

    def __init__(self, width: int, heads: int, window: int) -> None:
        super().__init__()
        self.heads = heads
        self.window = window
        self.fits_triton = window**2 <= by_triton.MAX_TOKENS and width // heads <= by_triton.MAX_DEPTH
        self.uses_triton = False
        self.relative_position_bias_table = nn.Parameter(torch.empty((2 * window - 1) ** 2, heads))
        nn.init.trunc_normal_(self.relative_position_bias_table, std=0.02)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.register_buffer("positions", relative_positions(window).flatten(), persistent=False)

    def forward(self, windows: Tensor, mask: Tensor | None) -> Tensor:
        if self.uses_triton and may_launch(self, windows):
            return self.triton(windows, mask)
        if window_attention.applies(windows):
            return window_attention.attend(windows, self.qkv, self.proj, self._bias(windows.shape[1]), mask)
        return self.fused(windows, mask)

    def triton(self, windows: Tensor, mask: Tensor | None) -> Tensor:
        """Attend with our own kernel, which neither pads the heads nor builds a bias for each window."""
        qkv = self.qkv(windows).unflatten(2, (3, self.heads, -1))
        projected: Tensor = self.proj(by_triton.attend(qkv, self._bias(windows.shape[1]), mask))
        return projected

    def _bias(self, tokens: int) -> Tensor:
        table = self.relative_position_bias_table.T
        return bias_lookup.look_up(table, self.positions).view(-1, tokens, tokens)

    def fused(self, windows: Tensor, mask: Tensor | None) -> Tensor:
        """Attend with torch's own fused kernels."""
        count, tokens, width = windows.shape
        depth = width // self.heads
        # The fused kernels take head widths in multiples of 8; zeros change no logit.
        qkv = functional.pad(self.qkv(windows).view(count, tokens, 3, self.heads, depth), (0, -depth % 8))
        bias = self._bias(tokens).to(qkv.dtype)
        if mask is not None:
            # Each window has its own mask. Treating an image's windows as heads lets the batch share one bias.
            bias = (bias + mask.to(qkv.dtype)).flatten(0, 1)
        query, key, value = qkv.permute(2, 0, 3, 1, 4).reshape(3, -1, bias.shape[0], tokens, qkv.shape[-1])
        mixed = fused_attention(query, key, value, bias, scale=depth**-0.5)
        mixed = mixed[..., :depth].reshape(count, self.heads, tokens, depth)
        projected: Tensor = self.proj(mixed.transpose(1, 2).reshape(count, tokens, width))
        return projected
