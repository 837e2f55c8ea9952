"""The residual discriminator of Karras et al., "Analyzing and Improving the Image Quality of StyleGAN" (2020)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.core.data.samplers import group_size
from taskzoo.models.stylegan2.layers import GAIN, SLOPE, Blur, EqualisedLinear, blur_kernel, clamped


def with_deviation(features: Tensor, most: int) -> Tensor:
    """Add a channel that says how much each group of up to `most` consecutive samples varies."""
    size = group_size(len(features), most)
    groups = features.float().unflatten(0, (-1, size))
    deviation = ((groups - groups.mean(1, keepdim=True)).square().mean(1) + 1e-8).sqrt().mean((1, 2, 3))
    channel = deviation[:, None, None, None, None].expand(-1, size, 1, *features.shape[2:]).flatten(0, 1)
    return torch.cat([features, channel.to(features.dtype)], 1)


class Convolution(nn.Module):
    """An activated convolution whose weights are stored at unit scale. With a `stride` of 2 it pads nothing."""

    def __init__(self, inputs: int, outputs: int, side: int, limit: float | None, stride: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, side, side))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.scale = GAIN / math.sqrt(inputs * side**2)
        self.limit = limit
        self.stride = stride
        self.padding = side // 2 if stride == 1 else 0

    def forward(self, features: Tensor) -> Tensor:
        weight, bias = self.scale * self.weight, GAIN * self.bias
        features = functional.conv2d(features, weight, bias, self.stride, self.padding)
        return clamped(functional.leaky_relu(features, SLOPE), self.limit)


class Block(nn.Module):
    """Halves the side."""

    blur: Tensor

    def __init__(self, inputs: int, outputs: int, limit: float | None) -> None:
        super().__init__()
        self.first = Convolution(inputs, inputs, 3, limit)
        self.second = Convolution(inputs, outputs, 3, limit, stride=2)
        self.skip = nn.Parameter(torch.randn(outputs, inputs, 1, 1))
        self.register_buffer("blur", blur_kernel().repeat(inputs, 1, 1, 1) / 4, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        skipped = functional.conv2d(
            Blur.apply(features, self.blur, 1), self.skip / math.sqrt(len(self.blur)), stride=2
        )
        residual: Tensor = self.second(Blur.apply(self.first(features), self.blur, 2))
        return (skipped + residual) / math.sqrt(2)


class Discriminator(nn.Module):
    """Gives N x 1 logits for RGB images in -1..1.

    Args:
        widths: The channels at sides 4, 8, 16 and so on. The last of those sides is the image's.
        group: How many consecutive samples share a deviation; fewer where that does not divide the batch.
        conv_clamp: Keeps each convolution's output within plus and minus this. None does not.
    """

    def __init__(self, widths: Sequence[int], group: int = 4, conv_clamp: float | None = None) -> None:
        super().__init__()
        self.group = group
        self.from_rgb = Convolution(3, widths[-1], 1, conv_clamp)
        levels = range(len(widths) - 1, 0, -1)
        self.blocks = nn.Sequential(*(Block(widths[at], widths[at - 1], conv_clamp) for at in levels))
        self.last = Convolution(widths[0] + 1, widths[0], 3, conv_clamp)
        self.hidden = EqualisedLinear(16 * widths[0], widths[0])
        self.logit = EqualisedLinear(widths[0], 1)

    def forward(self, images: Tensor) -> Tensor:
        features = self.blocks(self.from_rgb(images.contiguous(memory_format=torch.channels_last)))
        features = self.last(with_deviation(features, self.group)).flatten(1)
        logits: Tensor = self.logit(GAIN * functional.leaky_relu(self.hidden(features), SLOPE))
        return logits
