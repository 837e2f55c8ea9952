"""What a task contributes to `make bench`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Peer:
    """What users would run instead, holding the same weights as our task."""

    trained: nn.Module  # its parameters go to the optimizer
    loss: Callable[[Any], Tensor]  # of our batch; in eval mode it equals the sum of our terms
    frozen: tuple[nn.Module, ...] = ()  # moved to the device, never put in training mode
    #: Inference on our batch, where it is timed too; it equals `Case.infer`.
    infer: Callable[[Any], Tensor] | None = None


@dataclass(frozen=True)
class Case:
    """Each module of `cases` has `make_case(tiny)`. The tiny form only tries the code out."""

    title: str
    peer_name: str
    model: type[nn.Module]
    #: Builds our full-size task on the CPU with its frozen networks loaded, as `train` would have it.
    task: Callable[[], Any]
    #: Returns a batch on the CPU. With `fresh_batches` it is called, and timed, in every step of both sides.
    batch: Callable[[], Any]
    peer: Callable[[Any], Peer]  # of our task
    target_default: float
    target_float32: float
    fresh_batches: bool = False
    infer: Callable[[Any, Any], Tensor] | None = None  # of our task and batch
    peer_package: str | None = None  # of the `peers` extra, which only `peer` may need
