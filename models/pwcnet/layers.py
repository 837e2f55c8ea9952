"""The layers of PWC-Net, of which MaskFlowNet is built too. Level L has 1 / 2^L of the frames' size."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.core.bounds import MAX_STAGES, Width

SLOPE = 0.1
#: The levels that estimate a flow, in the order in which they do.
LEVELS = (6, 5, 4, 3, 2)
CONTEXT_DILATIONS = (1, 2, 4, 8, 16, 1)

SixWidths = Annotated[Sequence[Width], Field(min_length=6, max_length=6)]
Widths = Annotated[Sequence[Width], Field(min_length=1, max_length=MAX_STAGES)]
Radius = Annotated[int, Field(ge=0, le=32)]


def conv(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=dilation, dilation=dilation)


def doubling_conv(inputs: int, outputs: int) -> nn.ConvTranspose2d:
    return nn.ConvTranspose2d(inputs, outputs, 4, stride=2, padding=1)


def activate(features: Tensor) -> Tensor:
    return functional.leaky_relu(features, SLOPE, inplace=True)


def initialise(network: nn.Module) -> None:
    """Give every convolution Kaiming-normal weights and no bias."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d) and module.bias is not None:
            nn.init.kaiming_normal_(module.weight)
            nn.init.zeros_(module.bias)


class Chain(nn.Sequential):
    """Convolutions, each followed by a leaky ReLU."""

    def forward(self, features: Tensor) -> Tensor:
        for layer in self:
            features = activate(layer(features))
        return features


class Pyramid(nn.Sequential):
    """Gives an image's features by level, from 1 to 6, as a list: DeepSpeed's stage 3 fails on numbers as keys."""

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        for inputs, width in zip([channels, *widths], widths, strict=False):
            self.append(Chain(conv(inputs, width, stride=2), conv(width, width), conv(width, width)))

    def forward(self, image: Tensor) -> list[Tensor]:
        features = [image]
        for chain in self:
            features.append(chain(features[-1]))
        return features


class Estimator(nn.Module):
    """Densely connected convolutions, of which each sees all before it. Gives their features, and a flow."""

    def __init__(self, inputs: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.dense = nn.ModuleList(conv(inputs + sum(widths[:at]), width) for at, width in enumerate(widths))
        self.width = inputs + sum(widths)
        self.flow = conv(self.width, 2)

    def forward(self, *parts: Tensor) -> tuple[Tensor, Tensor]:
        # Under autocast a float32 flow would widen every tensor that it is joined to.
        features = torch.cat([part.to(parts[0].dtype) for part in parts], 1)
        for layer in self.dense:
            features = torch.cat([activate(layer(features)), features], 1)
        return features, self.flow(features).float()


class Context(nn.Module):
    """Dilated convolutions that give a last correction of the flow."""

    def __init__(self, inputs: int, widths: Sequence[int]) -> None:
        super().__init__()
        layers = zip([inputs, *widths], widths, CONTEXT_DILATIONS, strict=False)
        self.dilated = Chain(*(conv(before, width, dilation=dilation) for before, width, dilation in layers))
        self.flow = conv(widths[-1], 2)

    def forward(self, features: Tensor) -> Tensor:
        correction: Tensor = self.flow(self.dilated(features))
        return correction


def cost_volume(first: Tensor, second: Tensor, radius: int, averages: bool) -> Tensor:
    """Return the similarity of each pixel of `first` to those of `second` around it, y being the slow index.

    It is the product of their features, summed over the channels or, if `averages`, their mean.
    """
    _, channels, height, width = first.shape
    side = 2 * radius + 1
    queries = (first / channels if averages else first).permute(0, 2, 3, 1).contiguous()
    keys = functional.pad(second, [radius] * 4).permute(0, 2, 1, 3)
    bands = []
    for shift in range(side):
        # One matrix product of whole rows is quicker than `side` products of shifted maps, though most of it
        # goes unused. Reading it in rows that are one longer moves each pixel's window to the front.
        products = (queries @ keys[:, shift : shift + height]).flatten(2)
        bands.append(
            functional.pad(products, (0, width)).unflatten(2, (width, width + side))[..., :side].clone()
        )
    return activate(torch.cat(bands, 3).permute(0, 3, 1, 2).contiguous())
