"""Attention within windows, with a learned bias for each relative position."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.models.swinir.products import attend, from_heads, to_heads


def relative_positions(window: int) -> Tensor:
    """Return, for each pair of a window's tokens, its row in the bias table."""
    token = torch.arange(window * window)
    rows, columns = token // window, token % window
    return (rows[:, None] - rows + window - 1) * (2 * window - 1) + columns[:, None] - columns + window - 1


class WindowAttention(nn.Module):
    """Takes windows x tokens x channels, and the mask of one image's windows if they are shifted."""

    positions: Tensor

    def __init__(self, width: int, heads: int, window: int) -> None:
        super().__init__()
        self.heads = heads
        self.relative_position_bias_table = nn.Parameter(torch.empty((2 * window - 1) ** 2, heads))
        nn.init.trunc_normal_(self.relative_position_bias_table, std=0.02)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("positions", relative_positions(window).flatten(), persistent=False)

    def forward(self, windows: Tensor, mask: Tensor | None) -> Tensor:
        return self.fused(windows, mask) if windows.is_cuda else self.by_matmul(windows, mask)

    def _bias(self, tokens: int) -> Tensor:
        table = self.relative_position_bias_table.T
        if table.is_cpu and torch.compiler.is_compiling() and not torch.compiler.is_exporting():
            # The compiler keeps what is stacked. It would repeat a single look-up for every window.
            return torch.stack([head[self.positions] for head in table.unbind(0)]).view(-1, tokens, tokens)
        return table.index_select(1, self.positions).view(-1, tokens, tokens)

    def fused(self, windows: Tensor, mask: Tensor | None) -> Tensor:
        """For GPUs."""
        count, tokens, width = windows.shape
        depth = width // self.heads
        # The fused kernels take head widths in multiples of 8; zeros change no logit.
        qkv = functional.pad(self.qkv(windows).view(count, tokens, 3, self.heads, depth), (0, -depth % 8))
        bias = self._bias(tokens).to(qkv.dtype)
        if mask is not None:  # one image's windows become heads, so that the batch shares one bias
            bias = (bias + mask.to(qkv.dtype)).flatten(0, 1)
        query, key, value = qkv.permute(2, 0, 3, 1, 4).reshape(3, -1, bias.shape[0], tokens, qkv.shape[-1])
        mixed = functional.scaled_dot_product_attention(query, key, value, bias[None], scale=depth**-0.5)
        mixed = mixed[..., :depth].reshape(count, self.heads, tokens, depth)
        projected: Tensor = self.proj(mixed.transpose(1, 2).reshape(count, tokens, width))
        return projected

    def by_matmul(self, windows: Tensor, mask: Tensor | None) -> Tensor:
        """For CPUs, where the fused kernel is slower and has no gradient for the bias."""
        count, tokens, width = windows.shape
        depth = width // self.heads
        if torch.is_autocast_enabled("cpu"):
            windows = windows.to(torch.get_autocast_dtype("cpu"))
        to_query, to_key, to_value = self.qkv.weight.chunk(3)
        weights = torch.stack([to_query * depth**-0.5, to_key, to_value])
        query, key, value = to_heads(windows, weights.to(windows.dtype))
        # The softmax cancels the keys' offset. Its rows sum to 1, so the values' offset passes through it.
        query_offset, _, value_offset = self.qkv.bias.chunk(3)
        query = query + (query_offset[:, None] * depth**-0.5).to(query.dtype)
        query, key, value = (each.view(-1, depth, tokens) for each in (query, key, value))
        mixed = attend(query, key, value, self._bias(tokens), mask).view(count, width, tokens)
        projected = from_heads(mixed, self.proj.weight.to(mixed.dtype))
        offset = self.proj.bias + (self.proj.weight * value_offset).sum(1)
        return projected + offset.to(projected.dtype)
