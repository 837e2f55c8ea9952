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
    #: Other maps by name. `predict` can write the one called `uncertainty`, which is N x 1 x H x W.
    extras: Mapping[str, Tensor] = {}
    #: For each full-size stage, how its error is distributed, as N x 2 x H x W: the log odds of a wide Laplace
    #: distribution against one of scale 1, and the log of the wide one's scale. Empty for most models.
    mixtures: Sequence[Tensor] = ()
