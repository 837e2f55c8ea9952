"""Decides when our Triton kernels may run, and launches them."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from taskzoo.core.tracing import is_exporting
from taskzoo.errors import UserError

#: torch brings Triton only in its CUDA builds for Linux.
HAS_TRITON = find_spec("triton") is not None
#: Triton's interpreter runs kernels on the CPU.
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def may_launch(module: nn.Module, inputs: Tensor) -> bool:
    """Kernels serve training and half precision. Scores come from eval mode in float32, so they never use them."""
    if not (inputs.is_cuda or IS_INTERPRETED) or is_exporting():
        return False
    return module.training or torch.is_autocast_enabled(inputs.device.type)


def launch(name: str, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Run the kernel `name`, such as `block_kernels.forward`, on the device of its first argument."""
    if not HAS_TRITON:
        raise UserError("SwinIR's kernels need Triton. Set kernels=false and model.gpu_attention=torch.")
    file, kernel = name.split(".")
    with torch.cuda.device_of(arguments[0]):
        getattr(import_module(f"taskzoo.models.cuda.{file}"), kernel)[grid](*arguments, **options)
