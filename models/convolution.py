"""A convolution that stays fast in channels-last on processors without AVX-512."""

from typing import Any

import torch
from torch import Tensor, nn

#: There oneDNN's channels-last kernel for the weights' gradient takes two to three times as long as its NCHW one.
SLOW_WEIGHT_GRADIENT = torch.backends.cpu.get_cpu_capability() == "AVX2"
NARROWEST = 64  # with fewer input channels, transposing costs what it saves


class Conv2d(nn.Conv2d):
    """`nn.Conv2d` in all but the kernel that computes its weights' gradient."""

    def forward(self, x: Tensor) -> Tensor:
        if not (SLOW_WEIGHT_GRADIENT and self._gains(x)):
            return super().forward(x)
        output: Tensor = _PlanarWeightGradient.apply(x, self.weight, self.bias, self.stride, self.padding)
        return output

    def _gains(self, x: Tensor) -> bool:
        plain = self.groups == 1 and self.dilation == (1, 1) and self.padding_mode == "zeros"
        return (
            x.is_cpu
            and not torch.compiler.is_compiling()
            and torch.is_grad_enabled()
            and not torch.is_autocast_enabled("cpu")
            and self.weight.requires_grad
            and self.in_channels >= NARROWEST
            and self.kernel_size != (1, 1)
            and plain
            and not isinstance(self.padding, str)
            and x.dtype == torch.float32
            and x.is_contiguous(memory_format=torch.channels_last)
        )


class _PlanarWeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride, ctx.padding = stride, padding
        return torch.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors

        def gradients(gradient: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> Any:
            shape = (ctx.stride, ctx.padding, (1, 1), False, (0, 0), 1)
            return torch.ops.aten.convolution_backward(gradient, x, weight, None, *shape, wanted)

        of_x = gradients(gradient, x, weight, [True, False, False])[0] if ctx.needs_input_grad[0] else None
        of_weight = gradients(
            gradient.contiguous(), x.contiguous(), weight.contiguous(), [False, True, False]
        )[1]
        return of_x, of_weight, gradient.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None, None, None
