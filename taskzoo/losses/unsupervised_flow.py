"""Flow losses that need no truth, after UFlow (Jonschkowski et al., 2020) and SMURF (Stone et al., 2021).

Frames are N x C x H x W in 0..1, flows N x 2 x H x W, and masks N x 1 x H x W.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from taskzoo.io.images import LUMA
from taskzoo.models.warping import arrivals, share_inside, warp

CENSUS_RADIUS = 3
#: Smoothness is measured on a flow this many times smaller, in its pixels.
SMOOTHNESS_STRIDE = 4
#: How quickly an edge of the image excuses an edge of the flow.
EDGE_SHARPNESS = 150


class Census:
    """Compares each pixel's neighbourhood in `first` with that in `second`, whatever their brightness."""

    def __init__(self, first: Tensor, second: Tensor) -> None:
        self.signature = _signature(_grey(first))
        self.second = _grey(second)
        self.interior = torch.zeros_like(self.second)
        self.interior[..., CENSUS_RADIUS:-CENSUS_RADIUS, CENSUS_RADIUS:-CENSUS_RADIUS] = 1

    def __call__(self, flow: Tensor, visible: Tensor) -> Tensor:
        """Return the cost of `flow` on the pixels that are `visible`, stay in the frame and are off its border."""
        # The 49 channels are made again in the backward pass. Kept for all of RAFT's stages, they would fill a GPU.
        cost: Tensor = checkpoint(
            self._cost, warp(self.second, flow), use_reentrant=False, preserve_rng_state=False
        )
        weight = visible.detach() * self.interior * (share_inside(flow) >= 1)
        return ((weight * cost).sum((1, 2, 3)) / (weight.sum((1, 2, 3)) + 1e-6)).mean()

    def _cost(self, warped: Tensor) -> Tensor:
        squares = (self.signature - _signature(warped)).square()
        return torch.pow((squares / (0.1 + squares)).sum(1, keepdim=True) + 0.01, 0.4)


def _grey(frames: Tensor) -> Tensor:
    """Return one channel in 0..255."""
    if frames.shape[1] != len(LUMA):
        return 255 * frames.mean(1, keepdim=True)
    red, green, blue = frames.chunk(3, 1)
    return 255 * (LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue)


def _signature(grey: Tensor) -> Tensor:
    """Return the soft sign of each neighbour's difference from the pixel."""
    height, width = grey.shape[2:]
    padded = functional.pad(grey, [CENSUS_RADIUS] * 4)
    shifts = range(2 * CENSUS_RADIUS + 1)
    columns = torch.cat([padded[..., x : x + width] for x in shifts], 1)
    differences = torch.cat([columns[:, :, y : y + height] for y in shifts], 1) - grey
    return differences * torch.rsqrt(0.81 + differences.square())


def smoothness(flow: Tensor, frames: Tensor, order: int) -> Tensor:
    """Return the size of the flow's differences of this `order`, where `frames` have no edge."""
    flow = functional.avg_pool2d(flow, SMOOTHNESS_STRIDE, ceil_mode=True) / SMOOTHNESS_STRIDE
    frames = functional.avg_pool2d(frames, SMOOTHNESS_STRIDE, ceil_mode=True)
    total = flow.new_zeros(())
    for axis in (2, 3):
        if (length := flow.shape[axis] - order) > 0:
            contrast = frames.narrow(axis, order, length) - frames.narrow(axis, 0, length)
            weight = torch.exp(-EDGE_SHARPNESS * contrast.abs().mean(1, keepdim=True))
            total = total + (weight * (flow.diff(order, axis).square() + 1e-6).sqrt()).mean() / 2
    return total


def is_consistent(forward: Tensor, backward: Tensor) -> Tensor:
    """Return where the backward flow leads a pixel back to its start. Elsewhere it is most likely hidden."""
    back = warp(backward, forward)
    miss = (forward + back).square().sum(1, keepdim=True)
    return miss <= 0.01 * (forward.square() + back.square()).sum(1, keepdim=True) + 0.5


#: From the forward and the backward flow to how visible each pixel of the first frame is in the second, 0..1.
VISIBILITIES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "splat": lambda _, backward: arrivals(backward).clamp(max=1),
    "consistency": lambda forward, backward: is_consistent(forward, backward).float(),
    "all": lambda forward, _: torch.ones_like(forward[:, :1]),
}
