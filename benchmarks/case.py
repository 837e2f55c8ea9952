"""What a task contributes to `make bench` and `make gpu-report`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn


class Shape(NamedTuple):
    """Of a batch of the network's inputs."""

    samples: int
    height: int
    width: int

    def __str__(self) -> str:
        return " x ".join(map(str, self))


@dataclass(frozen=True)
class Peer:
    """What users would run instead, holding the same weights as our task."""

    trained: nn.Module  # its parameters go to the optimizer
    loss: Callable[[Any], Tensor]  # of our batch; in eval mode it equals the sum of our terms
    infer: Callable[[Any], Tensor]  # of our batch; it equals `Case.infer`, if there is one
    calls_per_result: int = 1  # of `infer`
    frozen: tuple[nn.Module, ...] = ()  # moved to the device, never put in training mode


@dataclass(frozen=True)
class Case:
    """Each module of `cases` has `make_case(tiny)`. The tiny form only tries the code out."""

    title: str
    peer_name: str
    model: type[nn.Module]
    #: Builds our full-size task on the CPU with its frozen networks loaded, as `train` would have it.
    task: Callable[[], Any]
    #: Returns a batch on the CPU. With `fresh_batches` it is called, and timed, in every step of both sides.
    batch: Callable[[Shape], Any]
    shape: Shape
    peer: Callable[[Any], Peer]  # of our task
    #: The speed-ups to reach over the float32 peer: in float32, and in bf16.
    targets: tuple[float, float]
    fresh_batches: bool = False
    infer: Callable[[Any, Any], Tensor] | None = None  # of our task and batch
    peer_package: str | None = None  # of the `peers` extra, which only `peer` may need
