"""torch's process-wide choices of GPU kernels.

TF32 has an older and a newer set of switches, and reading the older raises while the two disagree. Users may set
either, and Lightning reads the older. So we read only the newer, and keep both in step when we write.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

ResultT = TypeVar("ResultT")

_cublas: Any = torch.backends.cuda.matmul
_cudnn: Any = torch.backends.cudnn


def tf32_settings() -> tuple[str, str]:
    """Return "tf32", "ieee" or "none" (nobody has chosen) for matrix products and for convolutions."""
    return _cublas.fp32_precision, _cudnn.conv.fp32_precision


def set_tf32(products: str, convolutions: str) -> None:
    """Write settings such as `tf32_settings` returns, to both sets of switches."""
    _cublas.allow_tf32 = products == "tf32"
    _cudnn.allow_tf32 = convolutions == "tf32"
    _cublas.fp32_precision = products
    _cudnn.conv.fp32_precision = _cudnn.rnn.fp32_precision = convolutions


@contextmanager
def inference_kernels() -> Iterator[None]:
    """No TF32, and no search for the quickest convolution, which each new image size would repeat."""
    tf32 = tf32_settings()
    searches = _cudnn.benchmark
    set_tf32("ieee", "ieee")
    _cudnn.benchmark = False
    try:
        yield
    finally:
        set_tf32(*tf32)
        _cudnn.benchmark = searches


@contextmanager
def plain_float32(device: torch.device) -> Iterator[None]:
    """No autocast and no TF32; nor compiling or tuning, which each new image size would repeat."""
    with (
        inference_kernels(),
        torch.autocast(device.type, enabled=False),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


def run_in_dtype(function: Callable[[], ResultT], device: torch.device, dtype: torch.dtype) -> ResultT:
    """Call `function` as under `plain_float32`, but with autocast to `dtype`. Its results come back in float32."""
    with plain_float32(device):
        if dtype == torch.float32:
            return function()
        with torch.autocast(device.type, dtype):
            result = function()
    widened: ResultT = tree_map_only(
        Tensor, lambda each: each.float() if each.dtype == dtype else each, result
    )
    return widened
