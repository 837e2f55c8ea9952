"""Attention within windows, with a learned bias for each relative position."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

WINDOWS_AT_ONCE = 32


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
        return self.relative_position_bias_table.T.index_select(1, self.positions).view(-1, tokens, tokens)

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
        """For CPUs, where the fused kernel is slower and has no gradient for the bias.

        Each head's queries, keys and values are depth x tokens. The projections give and take that layout,
        so nothing is copied, and BLAS is twice as quick with the long side innermost.
        """
        count, tokens, width = windows.shape
        depth = width // self.heads
        weight, offset = (self._by_head(each, depth) for each in (self.qkv.weight, self.qkv.bias[:, None]))
        qkv = torch.bmm(weight.expand(count, -1, -1), windows.mT)
        qkv = qkv.add_(offset.to(qkv.dtype)).view(-1, 3, depth, tokens)
        bias = self._bias(tokens).to(qkv.dtype)
        if torch.is_grad_enabled() and qkv.requires_grad:
            mixed = _Attend.apply(qkv, bias, mask)
        else:
            mixed = torch.cat([part[:, 2] @ weights.mT for part, weights in _probabilities(qkv, bias, mask)])
        projected = torch.bmm(mixed.view(count, width, tokens).mT, self.proj.weight.T.expand(count, -1, -1))
        return projected.add_(self.proj.bias.to(projected.dtype))

    def _by_head(self, rows: Tensor, depth: int) -> Tensor:
        """Reorder (q, k, v) x heads to heads x (q, k, v), and fold the logits' scale into q."""
        query, key, value = rows.view(3, self.heads, depth, -1)
        return torch.stack([query * depth**-0.5, key, value], 1).flatten(0, 2)


def _probabilities(qkv: Tensor, bias: Tensor, mask: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield a few windows of `qkv` at a time with their attention, so that the logits stay in the cache."""
    heads = bias.shape[0]
    if torch.compiler.is_compiling():  # a traced loop would fix the image size
        logits = (qkv[:, 0].mT @ qkv[:, 1]).view(-1, 1 if mask is None else mask.shape[0], *bias.shape) + bias
        yield qkv, (logits if mask is None else logits + mask.to(logits.dtype)).softmax(-1).flatten(0, 2)
        return
    for image in qkv.split(len(qkv) if mask is None else len(mask) * heads):
        for index, part in enumerate(image.split(WINDOWS_AT_ONCE * heads)):
            logits = (part[:, 0].mT @ part[:, 1]).view(-1, *bias.shape).add_(bias)
            if mask is not None:
                logits.add_(mask[index * WINDOWS_AT_ONCE :][:WINDOWS_AT_ONCE])
            yield part, logits.softmax(-1).flatten(0, 1)


class _Attend(torch.autograd.Function):
    """Autograd would pick products with the short side innermost, and copy the logits to transpose them."""

    @staticmethod
    def forward(context: Any, qkv: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
        mixed, kept = [], []
        for part, weights in _probabilities(qkv, bias, mask):
            mixed.append(part[:, 2] @ weights.mT)
            kept.append(weights)
        context.save_for_backward(qkv, *kept)
        context.heads = bias.shape[0]
        return torch.cat(mixed)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        qkv, *kept = context.saved_tensors
        sizes, of_qkv, of_bias = [weights.shape[0] for weights in kept], torch.empty_like(qkv), []
        parts = (each.split(sizes) for each in (qkv, of_qkv, gradients[0].contiguous()))
        for part, of_part, of_mixed, weights in zip(*parts, kept, strict=True):
            query, key, value = part.unbind(1)
            of_logits = torch._softmax_backward_data(of_mixed.mT @ value, weights, -1, qkv.dtype)
            of_part[:, 0], of_part[:, 1], of_part[:, 2] = (
                key @ of_logits.mT,
                query @ of_logits,
                of_mixed @ weights,
            )
            of_bias.append(of_logits.unflatten(0, (-1, context.heads)).sum(0))
        return of_qkv, torch.stack(of_bias).sum(0), None
