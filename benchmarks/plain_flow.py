"""Our flow networks' weights, run as plain PyTorch ports run them: in NCHW, with torchvision's operations."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.optical_flow._utils import make_coords_grid
from torchvision.models.optical_flow.raft import CorrBlock
from torchvision.ops import deform_conv2d

from taskzoo.models.maskflownet.layers import stretch


def activate(features: Tensor) -> Tensor:
    return functional.leaky_relu(features, 0.1)


def correlate(first: Tensor, second: Tensor, radius: int) -> Tensor:
    height, width = first.shape[2:]
    padded = functional.pad(second, [radius] * 4)
    shifts = range(2 * radius + 1)
    products = [(first * padded[..., y : y + height, x : x + width]).mean(1) for y in shifts for x in shifts]
    return activate(torch.stack(products, 1))


def warp(features: Tensor, flow: Tensor) -> Tensor:
    count, _, height, width = features.shape
    x, y = (make_coords_grid(count, height, width).to(flow.device) + flow).unbind(1)
    grid = torch.stack([2 * x / (width - 1) - 1, 2 * y / (height - 1) - 1], -1)
    inside = functional.grid_sample(torch.ones_like(features), grid, align_corners=True)
    return functional.grid_sample(features, grid, align_corners=True) * (inside >= 0.9999)


def deform(layer: Any, features: Tensor, flow: Tensor) -> Tensor:
    offsets = flow.flip(1).repeat(1, 9, 1, 1)
    features, offsets = features.float(), offsets.float()  # torchvision has no bf16 kernel
    deformed: Tensor = deform_conv2d(features, offsets, layer.conv.weight, layer.conv.bias, padding=1)
    return deformed


class Plain(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.net: Any = copy.deepcopy(model)


class PlainPWCNet(Plain):
    def forward(self, first: Tensor, second: Tensor) -> list[Tensor]:
        """Return the five scales, finest first."""
        net = self.net
        own, other = map(net.pyramid, (first, second))
        features, flow = net.estimators["6"](correlate(own[6], other[6], net.radius))
        flows = [flow]
        for level in (5, 4, 3, 2):
            guess = net.flow_doublers[str(level)](flows[0])
            costs = correlate(own[level], warp(other[level], guess / 2**level), net.radius)
            hint = net.feature_doublers[str(level)](features)
            features, flow = net.estimators[str(level)](costs, own[level], guess, hint)
            flows.insert(0, flow)
        return [flow + net.context(features), *flows[1:]]


class PlainMaskFlowNet(Plain):
    def forward(self, first: Tensor, second: Tensor) -> list[Tensor]:
        """Return the second stage's five scales, finest first."""
        net = self.net.first_stage
        own, other = map(net.pyramid, (first, second))
        features, flow = net.estimators["6"](correlate(own[6], other[6], net.radius))
        earlier = {6: flow}
        for level in (5, 4, 3, 2):
            key = str(level)
            guess = stretch(earlier[level + 1], 2)
            mask = stretch(net.masks[key](features), 2)
            hint = activate(net.feature_doublers[key](features))
            warped = deform(net.warps[key], other[level], guess / 2**level) * mask.sigmoid()
            costs = correlate(own[level], activate(warped + net.fillers[key](hint)), net.radius)
            features, change = net.estimators[key](costs, own[level], hint, guess)
            earlier[level] = guess + change
        earlier[2] = earlier[2] + net.context(features)

        net = self.net.second_stage
        mask = stretch(mask, 4).sigmoid() - 0.5
        new_own = net.pyramid(torch.cat([first, torch.zeros_like(mask)], 1))
        new_other = net.pyramid(torch.cat([warp(second, stretch(earlier[2], 4)), mask], 1))
        flows: list[Tensor] = []
        for level in (6, 5, 4, 3, 2):
            key = str(level)
            guess = stretch(flows[0], 2) if flows else earlier[6]
            warped = activate(deform(net.warps[key], other[level], guess / 2**level))
            parts = [correlate(own[level], warped, 2), correlate(new_own[level], new_other[level], 2), guess]
            if flows:
                parts = [own[level], activate(net.feature_doublers[key](features)), *parts, earlier[level]]
            features, change = net.estimators[key](*parts)
            flows.insert(0, guess + change)
        return [flows[0] + net.context(features), *flows[1:]]


class PlainSEARAFT(Plain):
    def forward(self, first: Tensor, second: Tensor, iterations: int) -> list[Tensor]:
        """Return every estimate: its flow, and the two logits and two log scales of its error."""
        net = self.net
        frames = [2 * frame - 1 for frame in (first, second)]
        correlation = CorrBlock(num_levels=net.levels, radius=net.radius)
        correlation.build_pyramid(*map(net.feature_encoder, frames))
        hidden, context = net.init_conv(net.context_encoder(torch.cat(frames, 1))).chunk(2, 1)
        pixels = make_coords_grid(len(hidden), *hidden.shape[2:]).to(hidden.device)
        flow = torch.zeros_like(pixels)
        estimates = []
        for iteration in range(iterations + 1):
            if iteration:
                flow = flow.detach()
                hidden = net.update_block(hidden, context, flow, correlation.index_pyramid(pixels + flow))
            change, info = net.flow_head(hidden).split([2, 4], 1)
            flow = flow + change
            estimates.append(self.upsample(torch.cat([8 * flow, info], 1), hidden))
        return estimates

    def upsample(self, maps: Tensor, hidden: Tensor) -> Tensor:
        count, channels, height, width = maps.shape
        weights = self.net.upsampler.mask_predictor(hidden).view(count, 1, 9, 64, height, width).softmax(2)
        neighbours = functional.unfold(maps, 3, padding=1).view(count, channels, 9, 1, height, width)
        return functional.pixel_shuffle((weights * neighbours).sum(2).flatten(1, 2), 8)
