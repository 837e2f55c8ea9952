"""The PWC-Net network."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor, nn

from taskzoo.core.bounds import Width, bounded
from taskzoo.models.flow_pyramid import FINEST_STRIDE
from taskzoo.models.pwcnet import layers, pretrained
from taskzoo.models.pwcnet.arithmetic import Arithmetic, PyramidNetwork
from taskzoo.models.pwcnet.layers import LEVELS, Radius, SixWidths, Widths
from taskzoo.models.stems import adapt_stems
from taskzoo.models.warping import destinations, resize_flow, sample


class WindFlowArithmetic(Arithmetic):
    def warp(self, features: Tensor, flow: Tensor) -> Tensor:
        """WindFlow mixes two conventions for a pixel's place, which moves it by up to half a pixel."""
        height, width = features.shape[2:]
        x, y = destinations(flow).unbind(1)
        return sample(features, torch.stack([x * width / (width - 1), y * height / (height - 1)], 1) - 0.5)


ARITHMETICS = {
    "corrected": Arithmetic(),
    "windflow": WindFlowArithmetic(averages=False, warp_unit=20),
    "nvlabs": Arithmetic(output_unit=20, warp_unit=20, resizes=True),
    "sniklaus": Arithmetic(output_unit=20, warp_unit=20, resizes=True, least_inside=0.999),
}


class PWCNet(PyramidNetwork):
    """Flow in pixels (x, then y) from `first` to `second`, which are in 0..1 and of any size.

    The defaults are the full-size network.

    Args:
        channels: The channels of each frame.
        arithmetic: `corrected`, or that of the code which trained the weights: `windflow`, `nvlabs` or `sniklaus`.
        pyramid_widths: The channels of the features at each of the six levels.
        estimator_widths: The channels of the densely connected layers that estimate each level's flow.
        dilated_widths: The channels of the six layers of the context network, which corrects the finest flow.
        radius: How many cells a cost volume reaches to each side.
    """

    @bounded("model")
    def __init__(
        self,
        channels: Width = 3,
        arithmetic: Literal["corrected", "windflow", "nvlabs", "sniklaus"] = "corrected",
        pyramid_widths: SixWidths = (16, 32, 64, 96, 128, 196),
        estimator_widths: Widths = (128, 128, 96, 64, 32),
        dilated_widths: SixWidths = (128, 128, 128, 96, 64, 32),
        radius: Radius = 4,
    ) -> None:
        super().__init__()
        self.channels = channels
        self.arithmetic = ARITHMETICS[arithmetic]
        self.radius = radius
        costs = (2 * radius + 1) ** 2
        self.pyramid = layers.Pyramid(channels, pyramid_widths)
        estimator = layers.Estimator(costs, estimator_widths)
        self.estimators = nn.ModuleDict({str(LEVELS[0]): estimator})
        self.flow_doublers = nn.ModuleDict()
        self.feature_doublers = nn.ModuleDict()
        for level in LEVELS[1:]:
            self.flow_doublers[str(level)] = layers.doubling_conv(2, 2)
            self.feature_doublers[str(level)] = layers.doubling_conv(estimator.width, 2)
            estimator = layers.Estimator(costs + pyramid_widths[level - 1] + 4, estimator_widths)
            self.estimators[str(level)] = estimator
        self.context = layers.Context(estimator.width, dilated_widths)
        layers.initialise(self)

    def blocks(self) -> list[nn.Module]:
        return [*self.pyramid, *self.estimators.values(), self.context]

    def adapt_weights(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Fit weights that were trained on another number of channels to this model's."""
        return adapt_stems(state, [pretrained.STEM], self.channels)

    def estimate(self, first: Tensor, second: Tensor) -> list[Tensor]:
        arithmetic = self.arithmetic
        count = first.shape[0]
        pyramid = self.pyramid(torch.cat([first, second]).to(memory_format=torch.channels_last))
        coarsest = pyramid[LEVELS[0]]
        costs = layers.cost_volume(coarsest[:count], coarsest[count:], self.radius, arithmetic.averages)
        features, flow = self.estimators[str(LEVELS[0])](costs)
        flows = [flow]
        for level in LEVELS[1:]:
            own = pyramid[level][:count]
            guess = self.flow_doublers[str(level)](flow).float()
            warped = arithmetic.warp(pyramid[level][count:], guess * (arithmetic.warp_unit / 2**level))
            costs = layers.cost_volume(own, warped, self.radius, arithmetic.averages)
            hint = self.feature_doublers[str(level)](features)
            features, flow = self.estimators[str(level)](costs, own, guess, hint)
            flows.insert(0, flow)
        flows[0] = flow + self.context(features)
        return [arithmetic.output_unit * each for each in flows]

    def to_frame_size(self, finest: Tensor, height: int, width: int) -> Tensor:
        """The authors resize the finest scale in one go."""
        return resize_flow(finest / FINEST_STRIDE, height, width)
