"""A channels-last convolution whose weights get their gradient from matrix products, where oneDNN is slow."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.models.cpu.processor import SLOW_WEIGHT_GRADIENT

NARROWEST = 64  # with fewer input channels, the matrix products are no faster


class Conv2d(nn.Conv2d):
    """`nn.Conv2d` in all but how its weights' gradient is computed."""

    def forward(self, x: Tensor) -> Tensor:
        if not applies(self, x):
            return super().forward(x)
        output: Tensor = _MatmulWeightGradient.apply(x, self.weight, self.bias, self.stride, self.padding)
        return output


def applies(conv: nn.Conv2d, x: Tensor) -> bool:
    plain = conv.groups == 1 and conv.dilation == (1, 1) and conv.padding_mode == "zeros"
    return (
        x.is_cpu
        and SLOW_WEIGHT_GRADIENT
        and not torch.compiler.is_compiling()
        and torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cpu")
        and conv.weight.requires_grad
        and conv.in_channels >= NARROWEST
        and conv.kernel_size != (1, 1)
        and plain
        and not isinstance(conv.padding, str)
        and x.dtype == torch.float32
        and x.is_contiguous(memory_format=torch.channels_last)
    )


class _MatmulWeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        ctx.padding = padding
        return torch.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_x = None
        of_bias = None
        if ctx.needs_input_grad[0]:
            shape = (ctx.stride, ctx.padding, (1, 1), False, (0, 0), 1, (True, False, False))
            of_x = torch.ops.aten.convolution_backward(gradient, x, weight, None, *shape)[0]
        if ctx.needs_input_grad[2]:
            of_bias = gradient.sum((0, 2, 3))
        taps = _tap_gradients(gradient, x, weight.shape[2:], ctx.stride, ctx.padding)
        return of_x, torch.stack(taps, 2).view(weight.shape), of_bias, None, None


def _tap_gradients(
    gradient: Tensor, x: Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> list[Tensor]:
    """Return the out x in gradient of each of the kernel's taps, as one matrix product over all pixels."""
    height, width = gradient.shape[2:]
    gradient = gradient.permute(0, 2, 3, 1)
    x = functional.pad(x.permute(0, 2, 3, 1), (0, 0, padding[1], padding[1], padding[0], padding[0]))
    taps = list(product(*map(range, kernel)))
    if tuple(stride) == (1, 1) and width >= 8 * kernel[1]:
        # With the gradient padded to the same width, each tap's pixels are a slice of one matrix, not a copy.
        starts = [row * x.shape[2] + column for row, column in taps]
        padded = functional.pad(gradient, (0, 0, 0, kernel[1] - 1, 0, kernel[0] - 1))
        rows = padded.flatten(0, 2)[: -starts[-1]]
        x = x.flatten(0, 2)
        return [rows.T @ x[start : start + len(rows)] for start in starts]
    rows = gradient.flatten(0, 2)
    seen = (x[:, row :: stride[0], column :: stride[1]][:, :height, :width] for row, column in taps)
    return [rows.T @ pixels.flatten(0, 2) for pixels in seen]
