"""The layer through which models reach the two kernels for channels-last convolutions."""

from torch import Tensor, nn

from taskzoo.models.cpu.weight_cast import cast_weight
from taskzoo.models.cpu.weight_gradient import convolve


class Conv2d(nn.Conv2d):
    """`nn.Conv2d` in all but how its weights are cast, and how their gradient is computed."""

    def forward(self, x: Tensor) -> Tensor:
        return convolve(self, x, cast_weight(self, x))
