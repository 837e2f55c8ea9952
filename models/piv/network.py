"""A network for particle images, which deforms the second frame by its flow so far and matches again."""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.core.arguments import RemembersArguments
from taskzoo.core.bounds import MAX_STAGES, Width, bounded
from taskzoo.errors import check_at_least
from taskzoo.models.flow_output import FlowOutput
from taskzoo.models.piv import matching
from taskzoo.models.piv.matching import CELL, blur, enlarged, halved
from taskzoo.models.raft.padding import EvenPadding
from taskzoo.models.warping import share_inside, warp

#: The sigmas, in cells, of the windows in which a pass proposes its steps.
WINDOWS = (0.8, 1.6, 3.2)
#: How many pixels each pass correlates to each side, at full size and at half size.
RADIUS = 2

Dilations = Annotated[
    Sequence[Annotated[int, Field(ge=1, le=64)]], Field(min_length=1, max_length=MAX_STAGES)
]


class PIVNet(nn.Module, RemembersArguments):
    """Flow in pixels (x, then y) from `first` to `second`, which are of any size and brightness.

    A wide correlation finds the flow to about a pixel. Each pass then proposes least-squares steps and
    smoothings in windows of several sizes, and the network says which cells to trust and how much of each to take.

    Args:
        channels: The channels of each frame, which are averaged.
        width: The channels of the network's state.
        dilations: The dilation of each residual layer, in cells of 4 pixels.
        reach: The longest motion along each axis that is searched for, in pixels. No weights depend on it.
    """

    usual_iterations = 6

    @bounded("model")
    def __init__(
        self,
        channels: Width = 1,
        width: Width = 96,
        dilations: Dilations = (1, 2, 4, 8, 1, 2, 4, 1),
        reach: Annotated[int, Field(ge=1, le=64)] = 20,
    ) -> None:
        super().__init__()
        self.channels = channels
        self.width = width
        self.reach = reach
        self.refiner = Refiner(width, dilations)

    def blocks(self) -> list[nn.Module]:
        return [self.refiner]

    def iterated_flow(self, first: Tensor, second: Tensor, iterations: int) -> FlowOutput:
        """Return the final flow with the flow after each pass."""
        flows = self(first, second, iterations, all_outputs=True)
        return FlowOutput(flows[-1], flows)

    def forward(
        self, first: Tensor, second: Tensor, iterations: int = usual_iterations, all_outputs: bool = False
    ) -> Tensor | list[Tensor]:
        """Return the final flow or, with `all_outputs`, the flow after each pass."""
        check_at_least("iterations", iterations)
        padding = EvenPadding(first, 2 * CELL, levels=1)
        first, second = (
            matching.normalised(padding.add(frame.float().mean(1, keepdim=True))) for frame in (first, second)
        )
        flow = matching.coarse_flow(first, second, self.reach)
        state = flow.new_zeros(flow.shape[0], self.width, *flow.shape[2:])
        flows = []
        for _ in range(iterations):
            state, flow = self.refiner(state, flow.detach(), first, second)
            flows.append(flow)
        if all_outputs:
            return [padding.remove(enlarged(each)) for each in flows]
        return padding.remove(enlarged(flow))


class Refiner(nn.Module):
    """One pass, from the state and the flow of the cells to the next."""

    def __init__(self, width: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.proposals = 2 * len(WINDOWS) + 1
        self.read_match = nn.Conv2d(2 * (2 * RADIUS + 1) ** 2 + 9, width, 1)
        self.trust = nn.Conv2d(width, 1, 1)
        self.read_proposals = nn.Conv2d(3 * self.proposals, width, 1)
        self.layers = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation) for dilation in dilations
        )
        self.head = nn.Conv2d(width, self.proposals + 2, 1)
        # A new network takes the middle window's step, so it starts as Lucas and Kanade's method.
        self.head.weight.detach().mul_(0.05)
        assert self.head.bias is not None
        self.head.bias.detach().zero_()[1] = 0.7

    def forward(self, state: Tensor, flow: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        match, fine, coarse = _match(first, second, flow)
        state = state + self.read_match(match.contiguous(memory_format=torch.channels_last))
        trust = 2 * self.trust(functional.gelu(state)).float().sigmoid()
        steps = [matching.least_squares_step(trust * fine, sigma) for sigma in WINDOWS]
        steps.append(2 * matching.least_squares_step(coarse, WINDOWS[1]))
        proposals = torch.stack([*steps, *(blur(flow, sigma) - flow for sigma in WINDOWS)], 1)

        seen = proposals.detach()
        lengths = (seen.square().sum(2) + 1e-4).log() / 4 + 1
        seen = torch.cat([(4 * seen / (1 + 2 * seen.abs())).flatten(1, 2), lengths], 1)
        state = state + self.read_proposals(seen.contiguous(memory_format=torch.channels_last))
        for layer in self.layers:
            state = state + layer(functional.gelu(state))
        shares, correction = self.head(state).float().split([self.proposals, 2], 1)
        return state.tanh(), flow + (shares[:, :, None] * proposals).sum(1) + 0.25 * correction


def _match(first: Tensor, second: Tensor, flow: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return what the network sees of how well `flow` fits, and the normal equations at full and half size."""
    dense = enlarged(flow)
    inside = share_inside(dense)
    pair = first * inside, warp(second, dense)
    small = halved(pair[0]), halved(pair[1])
    fine = matching.normal_equations(*pair, inside, CELL)
    coarse = matching.normal_equations(*small, functional.avg_pool2d(inside, 2), CELL // 2)
    seen = [
        blur(matching.correlations(*pair, RADIUS, CELL), 1),
        blur(matching.correlations(*small, RADIUS, CELL // 2), 1.5) * 2,
        fine[:, :3],
        (fine[:, 3:] + 0.01).log() / 2 + 1,
        functional.avg_pool2d(inside, CELL),
        torch.sin(2 * math.pi * flow),  # interpolation's bias depends on the flow's fraction of a pixel
    ]
    return torch.cat(seen, 1), fine, coarse
