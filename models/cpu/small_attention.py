"""Attention over a small map by two matrix products, since the CPU's fused kernel is slow in bf16."""

import torch
from torch import Tensor

from taskzoo.models.attention import fused_attention

#: Up to this many, the attention matrix costs little memory.
FEW_PIXELS = 16 * 16


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return `scaled_dot_product_attention(query, key, value)` for N x heads x pixels x C tensors."""
    if not applies(query):
        return fused_attention(query, key, value)
    logits: Tensor = (query * query.shape[3] ** -0.5) @ key.mT
    return logits.softmax(-1) @ value


def applies(query: Tensor) -> bool:
    return query.is_cpu and query.dtype == torch.bfloat16 and query.shape[2] <= FEW_PIXELS
