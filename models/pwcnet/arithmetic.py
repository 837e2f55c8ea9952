"""Weights of PWC-Net and MaskFlowNet have one layout, but each source computes with them in its own way."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.core.arguments import RemembersArguments
from taskzoo.models.flow_output import FlowOutput
from taskzoo.models.flow_pyramid import cropped, enlarged, padded, pyramid_output, working_size
from taskzoo.models.warping import resize_flow, share_inside, warp


@dataclass(frozen=True)
class Arithmetic:
    """The defaults are the corrected arithmetic, which new runs use."""

    #: Whether a cost volume is a mean over channels. A sum makes a new network's flow tens of pixels long.
    averages: bool = True
    #: How many full-size pixels one unit of the network's flow is, in its output and in its warps.
    output_unit: float = 1
    warp_unit: float = 1
    #: Whether frames are resized to a multiple of 64 for inference, rather than padded.
    resizes: bool = False
    #: A warped pixel is zero unless this share of it comes from inside the frame.
    least_inside: float = 0.9999

    def warp(self, features: Tensor, flow: Tensor) -> Tensor:
        return warp(features, flow) * (share_inside(flow) >= self.least_inside)


class PyramidNetwork(nn.Module, RemembersArguments):
    """Takes frames of any size to and from the size that `estimate` works at."""

    arithmetic: Arithmetic

    def estimate(self, first: Tensor, second: Tensor) -> list[Tensor]:
        """Return the five scales in full-size pixels, x then y, finest first. Sides are multiples of 64."""
        raise NotImplementedError

    def enlarge(self, finest: Tensor) -> Tensor:
        return enlarged(finest)

    def staged_flow(self, first: Tensor, second: Tensor) -> FlowOutput:
        """Return the final flow with its five scales."""
        return pyramid_output(self(first, second, all_outputs=True), first)

    def forward(self, first: Tensor, second: Tensor, all_outputs: bool = False) -> Tensor | list[Tensor]:
        """Return the flow or, with `all_outputs`, its five scales over the frames as padded, finest first."""
        pair = torch.cat([first, second], 1)  # so that an export knows the frames to have one size
        if all_outputs or not self.arithmetic.resizes:
            scales = self.estimate(*padded(pair).chunk(2, 1))
            return scales if all_outputs else cropped(self.enlarge(scales[0]), first)
        resized = functional.interpolate(pair, working_size(pair), mode="bilinear")
        return self.to_frame_size(self.estimate(*resized.chunk(2, 1))[0], *first.shape[2:])

    def to_frame_size(self, finest: Tensor, height: int, width: int) -> Tensor:
        """Return the flow between frames of this size, given the finest scale for their resized copies."""
        return resize_flow(self.enlarge(finest), height, width)
