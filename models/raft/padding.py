"""Pads frames for RAFT and SEA-RAFT as their authors do: evenly, with the odd pixel last."""

from torch import Tensor
from torch.nn import functional

from taskzoo.core.tracing import larger


class EvenPadding:
    """For frames of the size of `frames`: to whole cells of `stride`, and enough for `levels` of correlation."""

    def __init__(self, frames: Tensor, stride: int, levels: int) -> None:
        self.height, self.width = frames.shape[2:]
        least_cells = max(2, 2 ** (levels - 1))  # so that the coarsest correlation keeps a pixel
        self.top, self.bottom = _margins(self.height, stride, least_cells)
        self.left, self.right = _margins(self.width, stride, least_cells)

    def add(self, frames: Tensor) -> Tensor:
        return functional.pad(frames, (self.left, self.right, self.top, self.bottom), mode="replicate")

    def remove(self, maps: Tensor) -> Tensor:
        return maps.narrow(2, self.top, self.height).narrow(3, self.left, self.width)


def _margins(side: int, stride: int, least_cells: int) -> tuple[int, int]:
    # In this form an export's symbolic sizes simplify to multiples of `cells`, which makes it far quicker.
    cells = larger((side + stride - 1) // stride, least_cells)
    margin = stride * cells - side
    return margin // 2, margin - margin // 2
