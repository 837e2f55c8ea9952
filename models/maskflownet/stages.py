"""MaskFlowNet's two stages. Their flows are in the units and the channel order of their `MaskArithmetic`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from taskzoo.models.flow_pyramid import FINEST_STRIDE
from taskzoo.models.maskflownet.layers import WarpingConv, stretch
from taskzoo.models.pwcnet import layers
from taskzoo.models.pwcnet.arithmetic import Arithmetic
from taskzoo.models.pwcnet.layers import LEVELS, activate, cost_volume

#: The channels that each level passes to the next, besides its flow.
HINT_WIDTH = 16
SECOND_RADIUS = 2


@dataclass(frozen=True)
class MaskArithmetic(Arithmetic):
    #: Whether warps read the flow as y, x, and whether the output is in that order too. WindFlow has only the first.
    warps_y_first: bool = False
    outputs_y_first: bool = False
    #: The levels at which the second stage compares the first frame with itself, not with the second.
    self_matched: tuple[int, ...] = ()
    #: Whether each channel's mean over both frames is subtracted.
    centres: bool = False

    def in_pixels(self, flow: Tensor, level: int) -> Tensor:
        """Return the x, y flow by which the features of this level are warped."""
        return (flow.flip(1) if self.warps_y_first else flow) * (self.warp_unit / 2.0**level)


class Sizes(NamedTuple):
    """The arguments of `MaskFlowNet` that both stages are built from."""

    channels: int
    pyramid_widths: Sequence[int]
    estimator_widths: Sequence[int]
    dilated_widths: Sequence[int]


class FirstEstimate(NamedTuple):
    """By level: the flow and both frames' features."""

    flows: dict[int, Tensor]
    first: dict[int, Tensor]
    second: dict[int, Tensor]
    #: The logits of the finest level's pixels being visible in the second frame.
    mask: Tensor


def finest_first(by_level: dict[int, Tensor]) -> list[Tensor]:
    return [by_level[level] for level in sorted(by_level)]


class Stage(nn.Module):
    """The layers that both stages have. `inputs` gives the channels that each level's estimator reads."""

    def __init__(
        self, sizes: Sizes, arithmetic: MaskArithmetic, channels: int, inputs: dict[int, int]
    ) -> None:
        super().__init__()
        self.arithmetic = arithmetic
        widths = {level: inputs[level] + sum(sizes.estimator_widths) for level in LEVELS}
        self.pyramid = layers.Pyramid(channels, sizes.pyramid_widths)
        self.estimators = nn.ModuleDict(
            {str(level): layers.Estimator(inputs[level], sizes.estimator_widths) for level in LEVELS}
        )
        self.feature_doublers = nn.ModuleDict(
            {str(level): layers.doubling_conv(widths[level + 1], HINT_WIDTH) for level in LEVELS[1:]}
        )
        self.context = layers.Context(widths[LEVELS[-1]], sizes.dilated_widths)
        self.warps = nn.ModuleDict()
        self.widths = widths

    def blocks(self) -> list[nn.Module]:
        return [*self.pyramid, *self.estimators.values(), self.context]

    def features_of(self, first: Tensor, second: Tensor) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        count = first.shape[0]
        both = self.pyramid(torch.cat([first, second]))
        own = {level: both[level][:count] for level in LEVELS}
        return own, {level: both[level][count:] for level in LEVELS}


class FirstStage(Stage):
    """MaskFlowNet-S: a PWC-Net that learns to mask what warping doubles, and to fill in for it."""

    def __init__(self, sizes: Sizes, arithmetic: MaskArithmetic, radius: int) -> None:
        costs = (2 * radius + 1) ** 2
        finer = {level: sizes.pyramid_widths[level - 1] for level in LEVELS[1:]}
        inputs = {LEVELS[0]: costs} | {
            level: costs + width + HINT_WIDTH + 2 for level, width in finer.items()
        }
        super().__init__(sizes, arithmetic, sizes.channels, inputs)
        self.radius = radius
        self.masks = nn.ModuleDict({str(level): layers.conv(self.widths[level + 1], 1) for level in finer})
        self.fillers = nn.ModuleDict({str(level): layers.conv(HINT_WIDTH, finer[level]) for level in finer})
        layers.initialise(self)
        self.warps.update({str(level): WarpingConv(width) for level, width in finer.items()})

    def forward(self, first: Tensor, second: Tensor) -> FirstEstimate:
        arithmetic = self.arithmetic
        own, other = self.features_of(first, second)
        costs = cost_volume(own[LEVELS[0]], other[LEVELS[0]], self.radius, arithmetic.averages)
        features, flow = self.estimators[str(LEVELS[0])](costs)
        flows = {LEVELS[0]: flow}
        for level in LEVELS[1:]:
            key = str(level)
            guess = stretch(flows[level + 1], 2)
            mask = stretch(self.masks[key](features), 2)
            hint = activate(self.feature_doublers[key](features))
            warped = self.warps[key](other[level], arithmetic.in_pixels(guess, level))
            warped = activate(warped * mask.sigmoid() + self.fillers[key](hint))
            costs = cost_volume(own[level], warped, self.radius, arithmetic.averages)
            features, change = self.estimators[key](costs, own[level], hint, guess)
            flows[level] = guess + change
        flows[LEVELS[-1]] = flows[LEVELS[-1]] + self.context(features)
        return FirstEstimate(flows, own, other, mask)


class SecondStage(Stage):
    """Refines the first stage's flow, seeing also the second frame as warped by it, and its mask."""

    def __init__(self, sizes: Sizes, arithmetic: MaskArithmetic) -> None:
        costs = 2 * (2 * SECOND_RADIUS + 1) ** 2
        inputs = {level: sizes.pyramid_widths[level - 1] + HINT_WIDTH + costs + 4 for level in LEVELS[1:]}
        super().__init__(sizes, arithmetic, sizes.channels + 1, {LEVELS[0]: costs + 2} | inputs)
        self.warps.update({str(level): WarpingConv(sizes.pyramid_widths[level - 1]) for level in LEVELS})

    def forward(self, first: Tensor, second: Tensor, earlier: FirstEstimate) -> list[Tensor]:
        """Return the flows, the finest first."""
        mask = stretch(earlier.mask, FINEST_STRIDE).sigmoid() - 0.5
        full_size = self.arithmetic.in_pixels(stretch(earlier.flows[LEVELS[-1]], FINEST_STRIDE), level=0)
        own, other = self.features_of(
            torch.cat([first, torch.zeros_like(mask)], 1),
            torch.cat([self.arithmetic.warp(second, full_size), mask], 1),
        )
        guess = earlier.flows[LEVELS[0]]
        costs = self._costs(LEVELS[0], guess, earlier, own[LEVELS[0]], other[LEVELS[0]])
        features, change = self.estimators[str(LEVELS[0])](*costs, guess)
        flows = {LEVELS[0]: guess + change}
        for level in LEVELS[1:]:
            key = str(level)
            guess = stretch(flows[level + 1], 2)
            hint = activate(self.feature_doublers[key](features))
            costs = self._costs(level, guess, earlier, own[level], other[level])
            features, change = self.estimators[key](
                earlier.first[level], hint, *costs, guess, earlier.flows[level]
            )
            flows[level] = guess + change
        flows[LEVELS[-1]] = flows[LEVELS[-1]] + self.context(features)
        return finest_first(flows)

    def _costs(
        self, level: int, guess: Tensor, earlier: FirstEstimate, own: Tensor, other: Tensor
    ) -> list[Tensor]:
        """Return the cost volumes of the first stage's features, warped by `guess`, and of this stage's."""
        arithmetic = self.arithmetic
        target = earlier.first if level in arithmetic.self_matched else earlier.second
        warped = activate(self.warps[str(level)](target[level], arithmetic.in_pixels(guess, level)))
        pairs = ((earlier.first[level], warped), (own, other))
        return [cost_volume(*pair, SECOND_RADIUS, arithmetic.averages) for pair in pairs]
