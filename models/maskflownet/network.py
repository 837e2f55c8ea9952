"""The MaskFlowNet network."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor, nn

from taskzoo.core.bounds import Width, bounded
from taskzoo.models.flow_pyramid import FINEST_STRIDE, enlarged
from taskzoo.models.maskflownet import pretrained
from taskzoo.models.maskflownet.layers import stretch
from taskzoo.models.maskflownet.stages import FirstStage, MaskArithmetic, SecondStage, Sizes, finest_first
from taskzoo.models.pwcnet.arithmetic import PyramidNetwork
from taskzoo.models.pwcnet.layers import Radius, SixWidths, Widths

ARITHMETICS = {
    "corrected": MaskArithmetic(),
    "windflow": MaskArithmetic(averages=False, warps_y_first=True, self_matched=(2, 3)),
    "published": MaskArithmetic(
        output_unit=20,
        warp_unit=20,
        resizes=True,
        warps_y_first=True,
        outputs_y_first=True,
        self_matched=(2, 3),
        centres=True,
    ),
}


class MaskFlowNet(PyramidNetwork):
    """Flow in pixels (x, then y) from `first` to `second`, which are in 0..1 and of any size.

    The defaults are the full-size network.

    Args:
        arithmetic: `corrected`, or that of the code which trained the weights: `windflow` or `published`.
        second_stage: Whether the flow is refined once more. Without that, this is MaskFlowNet-S.
        radius: How many cells the first stage's cost volumes reach to each side.
        channels, pyramid_widths, estimator_widths, dilated_widths: As for PWC-Net.
    """

    arithmetic: MaskArithmetic

    @bounded("model")
    def __init__(
        self,
        channels: Width = 3,
        arithmetic: Literal["corrected", "windflow", "published"] = "corrected",
        second_stage: bool = True,
        pyramid_widths: SixWidths = (16, 32, 64, 96, 128, 196),
        estimator_widths: Widths = (128, 128, 96, 64, 32),
        dilated_widths: SixWidths = (128, 128, 128, 96, 64, 32),
        radius: Radius = 4,
    ) -> None:
        super().__init__()
        self.channels = channels
        self.arithmetic = ARITHMETICS[arithmetic]
        sizes = Sizes(channels, pyramid_widths, estimator_widths, dilated_widths)
        self.first_stage = FirstStage(sizes, self.arithmetic, radius)
        self.second_stage = SecondStage(sizes, self.arithmetic) if second_stage else None

    def blocks(self) -> list[nn.Module]:
        return self.first_stage.blocks() + (self.second_stage.blocks() if self.second_stage else [])

    def adapt_weights(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Fit weights that were trained on another number of channels to this model's."""
        return pretrained.adapt(state, self.channels)

    def estimate(self, first: Tensor, second: Tensor) -> list[Tensor]:
        arithmetic = self.arithmetic
        mean = (first + second).mean((2, 3), keepdim=True) / 2 if arithmetic.centres else 0
        frames = [(frame - mean).to(memory_format=torch.channels_last) for frame in (first, second)]
        earlier = self.first_stage(*frames)
        flows = self.second_stage(*frames, earlier) if self.second_stage else finest_first(earlier.flows)
        flows = [arithmetic.output_unit * flow for flow in flows]
        return [flow.flip(1) for flow in flows] if arithmetic.outputs_y_first else flows

    def enlarge(self, finest: Tensor) -> Tensor:
        """The published weights were trained to be stretched. Our loss, like WindFlow's, aligns pixels' centres."""
        return stretch(finest, FINEST_STRIDE) if self.arithmetic.resizes else enlarged(finest)
