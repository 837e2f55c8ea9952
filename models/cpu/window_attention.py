"""SwinIR's window attention as matrix products. The CPU's fused kernel is slower, and has no gradient for a bias.

Each head's queries, keys and values are depth x tokens. The projections give and take that layout, so nothing
is copied, and BLAS is twice as quick with the long side innermost. The backward passes are written out because
autograd would pick products with the short side innermost, and copy the logits to transpose them.
`d_x` is the gradient of `x`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

WINDOWS_AT_ONCE = 32


def attend(windows: Tensor, qkv: nn.Linear, proj: nn.Linear, bias: Tensor, mask: Tensor | None) -> Tensor:
    """Attend within windows x tokens x width `windows`. `bias` is heads x tokens x tokens."""
    count, tokens, width = windows.shape
    depth = width // bias.shape[0]
    if torch.is_autocast_enabled("cpu"):
        windows = windows.to(torch.get_autocast_dtype("cpu"))
    to_query, to_key, to_value = qkv.weight.chunk(3)
    weights = torch.stack([to_query * depth**-0.5, to_key, to_value])
    query, key, value = _project_to_heads(windows, weights.to(windows.dtype))
    # Only the queries need their offset here. The softmax cancels the keys' offset. Its rows sum to 1,
    # so the values' offset passes through unchanged, and is added after the last projection.
    query_offset, _, value_offset = qkv.bias.chunk(3)
    query = query + (query_offset[:, None] * depth**-0.5).to(query.dtype)
    query, key, value = (each.view(-1, depth, tokens) for each in (query, key, value))
    mixed = _mix(query, key, value, bias, mask).view(count, width, tokens)
    projected = _project_from_heads(mixed, proj.weight.to(mixed.dtype))
    offset = proj.bias + (proj.weight * value_offset).sum(1)
    return projected + offset.to(projected.dtype)


def applies(windows: Tensor) -> bool:
    return not windows.is_cuda


def _project_to_heads(windows: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    """Apply each of the linear `weights` to windows x tokens x width, giving windows x width x tokens."""
    if not _takes_gradient(windows, weights):
        return _to_heads(windows, weights)
    projected: tuple[Tensor, ...] = _ToHeads.apply(windows, weights)
    return projected


def _project_from_heads(heads: Tensor, weight: Tensor) -> Tensor:
    """Apply a linear `weight` to windows x width x tokens, giving windows x tokens x width."""
    if not _takes_gradient(heads, weight):
        return torch.bmm(heads.mT, _for_each(heads, weight.T))
    projected: Tensor = _FromHeads.apply(heads, weight)
    return projected


def _mix(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
    """Mix `value`. All three are (windows x heads) x depth x tokens, and the query is scaled already."""
    if not _takes_gradient(query, key, value, bias):
        return torch.cat(
            [value[part] @ weights.mT for part, weights in _probabilities(query, key, bias, mask)]
        )
    mixed: Tensor = _Mix.apply(query, key, value, bias, mask)
    return mixed


def _takes_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _for_each(windows: Tensor, weight: Tensor) -> Tensor:
    return weight.expand(windows.shape[0], -1, -1)


def _to_heads(windows: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.bmm(_for_each(windows, weight), windows.mT) for weight in weights.unbind(0))


def _probabilities(
    query: Tensor, key: Tensor, bias: Tensor, mask: Tensor | None
) -> Iterator[tuple[slice, Tensor]]:
    """Yield a few windows at a time with their attention, so that the logits stay in the cache."""
    if torch.compiler.is_compiling():  # a traced loop would fix the image size
        logits = (query.mT @ key).view(-1, 1 if mask is None else mask.shape[0], *bias.shape) + bias
        logits = logits if mask is None else logits + mask
        yield slice(None), logits.softmax(-1).flatten(0, 2).to(query.dtype)
        return
    heads = len(bias)
    bias = bias.to(query.dtype)
    count = len(query) // heads
    per_image = count if mask is None else len(mask)
    for image in range(0, count, per_image):
        for start in range(0, per_image, WINDOWS_AT_ONCE):
            stop = min(start + WINDOWS_AT_ONCE, per_image)
            part = slice((image + start) * heads, (image + stop) * heads)
            logits = (query[part].mT @ key[part]).view(-1, *bias.shape).add_(bias)
            if mask is not None:
                logits.add_(mask[start:stop].to(query.dtype))
            yield part, logits.softmax(-1).flatten(0, 1)


class _ToHeads(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, windows: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        context.save_for_backward(windows, weights)
        return _to_heads(windows, weights)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        windows, weights = context.saved_tensors
        d_windows = torch.bmm(gradients[0].mT, _for_each(windows, weights[0]))
        for index in range(1, len(gradients)):
            d_windows.baddbmm_(gradients[index].mT, _for_each(windows, weights[index]))
        return d_windows, torch.stack([torch.bmm(gradient, windows).sum(0) for gradient in gradients])


class _FromHeads(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, heads: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(heads, weight)
        return torch.bmm(heads.mT, _for_each(heads, weight.T))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        heads, weight = context.saved_tensors
        (gradient,) = gradients
        return torch.bmm(_for_each(heads, weight.T), gradient.mT), torch.bmm(heads, gradient).sum(0).T


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, mask: Tensor | None
    ) -> Tensor:
        mixed = torch.empty_like(value)
        kept = []
        for part, weights in _probabilities(query, key, bias, mask):
            torch.bmm(value[part], weights.mT, out=mixed[part])
            kept.append(weights)
        context.save_for_backward(query, key, value, *kept)
        context.heads = bias.shape[0]
        return mixed

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, None]:
        query, key, value, *kept = context.saved_tensors
        d_query, d_key, d_value = (torch.empty_like(query) for _ in range(3))
        d_mixed = gradients[0].contiguous()
        d_bias = []
        part = slice(0, 0)
        for weights in kept:
            part = slice(part.stop, part.stop + weights.shape[0])
            d_logits = torch._softmax_backward_data(
                d_mixed[part].mT @ value[part], weights, -1, weights.dtype
            )
            torch.bmm(key[part], d_logits.mT, out=d_query[part])
            torch.bmm(query[part], d_logits, out=d_key[part])
            torch.bmm(d_mixed[part], weights, out=d_value[part])
            d_bias.append(d_logits.unflatten(0, (-1, context.heads)).sum(0))
        return d_query, d_key, d_value, torch.stack(d_bias).sum(0), None
