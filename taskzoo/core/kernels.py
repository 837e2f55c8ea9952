"""torch's process-wide choices of GPU kernels.

TF32 has an older and a newer set of switches, and reading the older raises while the two disagree. Users may set
either, and Lightning reads the older. So we read only the newer, and keep both in step when we write.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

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
