"""torch's fused attention, at any batch size and head count."""

import torch
from torch import Tensor
from torch.nn import functional

#: CUDA's kernels lay the batch and the heads along axes of their launch grid, which end here.
GRID_LIMIT = 65_535


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Attend over N x heads x tokens x C tensors. All N share `bias`, which is heads x tokens x tokens."""
    if not query.is_cuda or max(query.shape[:2]) <= GRID_LIMIT:
        mask = None if bias is None else bias[None]
        return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    axis = 0 if len(query) > GRID_LIMIT else 1
    queries, keys, values = (each.split(GRID_LIMIT, axis) for each in (query, key, value))
    biases = [bias] * len(queries) if bias is None or axis == 0 else bias.split(GRID_LIMIT)
    parts = zip(queries, keys, values, biases, strict=True)
    return torch.cat([fused_attention(*part, scale) for part in parts], axis)
