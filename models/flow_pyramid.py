"""What the flow networks with five scales share: the size that they work at, and the way back from it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from taskzoo.core.tracing import larger
from taskzoo.models.flow_output import FlowOutput

SIZE_MULTIPLE = 64
#: The finest scale is this many times smaller than the frames.
FINEST_STRIDE = 4


def working_size(frames: Tensor, least_cells: int = 1) -> tuple[int, int]:
    """Return the next height and width that the coarsest level divides, into `least_cells` or more."""
    cells: list[Any] = [larger((side - 1) // SIZE_MULTIPLE + 1, least_cells) for side in frames.shape[2:]]
    return SIZE_MULTIPLE * cells[0], SIZE_MULTIPLE * cells[1]


def padded(frames: Tensor, least_cells: int = 1) -> Tensor:
    """Repeat the last row and column up to `working_size`."""
    height, width = frames.shape[2:]
    rows, columns = working_size(frames, least_cells)
    return functional.pad(frames, (0, columns - width, 0, rows - height), mode="replicate")


def enlarged(finest: Tensor) -> Tensor:
    return functional.interpolate(finest, scale_factor=FINEST_STRIDE, mode="bilinear")


def cropped(flow: Tensor, frames: Tensor) -> Tensor:
    """Undo `padded`."""
    return flow.narrow(2, 0, frames.shape[2]).narrow(3, 0, frames.shape[3])


def pyramid_output(finest_first: Sequence[Tensor], frames: Tensor) -> FlowOutput:
    """Describe the five scales of the flow between `frames` as padded."""
    return FlowOutput(cropped(enlarged(finest_first[0]), frames), finest_first[::-1], FINEST_STRIDE)
