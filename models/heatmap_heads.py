"""Heads that turn a backbone's feature maps into one map of logits for each keypoint."""

import math
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

#: What every cell says before training. A map of 64 x 64 cells then sums to about as much as a target.
START_CONFIDENCE = 0.003


def _conv_norm(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def _output_layer(width: int, keypoint_count: int) -> nn.Conv2d:
    layer = nn.Conv2d(width, keypoint_count, 1)
    assert layer.bias is not None
    nn.init.constant_(layer.bias, math.log(START_CONFIDENCE))
    return layer


class FeaturePyramid(nn.Module):
    """Adds each map, from the coarsest on, into the next finer one. `channels` lists them from the finest on."""

    def __init__(self, channels: Sequence[int], width: int, keypoint_count: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(_conv_norm(each, width, 1) for each in channels)
        self.mixers = nn.ModuleList(_conv_norm(width, width, 3) for _ in channels)
        self.output = _output_layer(width, keypoint_count)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        x = self.mixers[-1](self.laterals[-1](features[-1]))
        for level in reversed(range(len(features) - 1)):
            finer = self.laterals[level](features[level])
            x = self.mixers[level](finer + functional.interpolate(x, finer.shape[-2:], mode="nearest"))
        logits: Tensor = self.output(x)
        return logits


class Doubling(nn.Module):
    """Doubles the resolution of a single map `count` times, by transposed convolutions."""

    def __init__(self, channels: int, width: int, keypoint_count: int, count: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for _ in range(count):
            self.layers.append(nn.ConvTranspose2d(channels, width, 4, 2, 1, bias=False))
            self.layers.append(nn.BatchNorm2d(width))
            self.layers.append(nn.ReLU(inplace=True))
            channels = width
        self.output = _output_layer(channels, keypoint_count)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        logits: Tensor = self.output(self.layers(features[0]))
        return logits
