"""A small heatmap network that trains from scratch in a minute, and needs no extra."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from taskzoo.models.heatmap_heads import FeaturePyramid

#: The channels at strides 2, 4, 8 and 16.
WIDTHS = (8, 16, 32, 48)
HEAD_WIDTH = 16


class SmallHeatmaps(nn.Module):
    """Plain convolutions under a feature pyramid. It maps pixel / 255 - 0.5 to heatmaps at stride 4."""

    heatmap_strides: Sequence[float] = (4,)

    def __init__(self, keypoint_count: int, head_width: int | None, coarsest_stride: int) -> None:
        super().__init__()
        widths = WIDTHS[: coarsest_stride.bit_length() - 1]
        self.stem = _layer(3, widths[0], 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_layer(inputs, outputs, 2), _layer(outputs, outputs, 1))
            for inputs, outputs in pairwise(widths)
        )
        self.head = FeaturePyramid(widths[1:], head_width or HEAD_WIDTH, keypoint_count)

    def blocks(self) -> list[nn.Module]:
        return list(self.stages)

    def forward(self, image: Tensor) -> Tensor:
        features = [self.stem(image.contiguous(memory_format=torch.channels_last))]
        for stage in self.stages:
            features.append(stage(features[-1]))
        heatmaps: Tensor = self.head(features[1:]).float().sigmoid()
        return heatmaps


def _layer(inputs: int, outputs: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
