"""Trains in NCHW where the weights' gradient is slow in channels-last."""

import torch
from torch import Tensor

from taskzoo.models.cpu.processor import SLOW_WEIGHT_GRADIENT


def fastest_layout(images: Tensor) -> torch.memory_format:
    """Return the memory format in which a convolutional network should process `images`."""
    return torch.contiguous_format if applies(images) else torch.channels_last


def applies(images: Tensor) -> bool:
    return (
        images.is_cpu
        and SLOW_WEIGHT_GRADIENT
        and torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cpu")
    )
