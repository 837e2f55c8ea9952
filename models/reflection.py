"""Padding by reflection, for images of any size and in exported graphs too."""

import torch
from torch import Tensor

from taskzoo.core.tracing import is_exporting


def reflected_to(image: Tensor, height: int, width: int) -> Tensor:
    """Pad bottom and right up to this size, folding back and forth where a side is very short."""
    for axis, padded in ((2, height), (3, width)):
        length = image.shape[axis]
        if is_exporting() or padded != length:
            period = torch.full((), 2 * length - 2, device=image.device, dtype=torch.int64).clamp(min=1)
            folded = torch.arange(padded, device=image.device) % period
            image = image.index_select(axis, torch.minimum(folded, period - folded))
    return image
