"""Everything that a flow network computes in one pass."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor


class FlowOutput(NamedTuple):
    """All flows are in full-size pixels, x then y."""

    #: The final flow, N x 2 x H x W.
    flow: Tensor
    #: The estimates that the loss reads, in the order computed, so that the last is the best.
    stages: Sequence[Tensor]
    #: None where each stage has the final flow's size. Otherwise the stages are a pyramid over the frames
    #: as padded below and to the right, and the last one is this many times smaller than those.
    pyramid_stride: int | None = None
    #: Other maps by name, such as masks and uncertainty.
    extras: Mapping[str, Tensor] = {}
