"""A strided convolution of a small map as one matrix product."""

import torch
from torch import Tensor, nn
from torch.nn import functional

#: With this many output pixels in a batch or fewer, a CPU spends longer repacking weights than convolving.
FEW_PIXELS = 128


class HalvingConv(nn.Conv2d):
    """A 3 x 3 convolution of stride 2 that keeps the number of channels."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, 2, 1)

    def forward(self, input: Tensor) -> Tensor:
        if not applies(input):
            return super().forward(input)
        patches = functional.pad(input, (1, 1, 1, 1)).unfold(2, 3, 2).unfold(3, 3, 2)
        rows = patches.permute(0, 2, 3, 1, 4, 5).flatten(3)
        return functional.linear(rows, self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


def applies(features: Tensor) -> bool:
    return not torch.compiler.is_compiling() and features.is_cpu and features[:, 0].numel() <= 4 * FEW_PIXELS
