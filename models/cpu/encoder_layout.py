"""Runs the style encoder in NCHW in float32, where a CPU's strided convolutions are slow in channels-last."""

import torch
from torch import Tensor


def fastest_layout(images: Tensor) -> torch.memory_format:
    """Return the memory format in which the style encoder should process `images`."""
    return torch.contiguous_format if applies(images) else torch.channels_last


def applies(images: Tensor) -> bool:
    return images.is_cpu and not torch.is_autocast_enabled("cpu")
