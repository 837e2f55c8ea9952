"""StyleGAN2's layers. Attribute names are those of the published files."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

SLOPE = 0.2
GAIN = math.sqrt(2)


def blur_kernel() -> Tensor:
    """The 4 x 4 filter that follows each doubling."""
    taps = torch.tensor([1.0, 3.0, 3.0, 1.0])
    return torch.outer(taps, taps) / 16


class Blur(torch.autograd.Function):
    """Filters each channel by a symmetric 4 x 4 kernel. Its derivative is itself, with the opposite padding.

    The second derivative of torch's own depthwise convolution loops over the channels, which a GPU does slowly.
    """

    @staticmethod
    def forward(context: Any, features: Tensor, kernel: Tensor, padding: int) -> Tensor:
        context.kernel, context.padding = kernel, padding
        return functional.conv2d(features, kernel.to(features.dtype), padding=padding, groups=len(kernel))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return Blur.apply(gradients[0], context.kernel, 3 - context.padding), None, None


def full_precision(like: Tensor) -> AbstractContextManager[Any]:
    """Suspend autocast. Codes are small offsets from a large average, which 16 bits would round away."""
    kind = like.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def clamped(values: Tensor, limit: float | None) -> Tensor:
    return values if limit is None else values.clamp(-limit, limit)


class EqualisedLinear(nn.Module):
    """A linear layer whose weights are stored at unit scale, times `1 / rate`."""

    def __init__(self, inputs: int, outputs: int, bias: float = 0.0, rate: float = 1.0) -> None:
        nn.Module.__init__(self)  # not `nn.Linear`'s, which would draw weights of its own for `StyleLinear`
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / rate)
        self.bias = nn.Parameter(torch.full((outputs,), bias))
        self.rate = rate
        self.scale = rate / math.sqrt(inputs)

    def forward(self, vectors: Tensor) -> Tensor:
        with full_precision(vectors):
            vectors = vectors.to(self.weight.dtype)
            return torch.addmm(self.bias, vectors, self.weight.T, beta=self.rate, alpha=self.scale)


class StyleLinear(EqualisedLinear, nn.Linear):  # type: ignore[misc]
    """The generator's linear layers are also torch's, so that `parameters.lora_rank` adapts them."""

    def __init__(self, inputs: int, outputs: int, bias: float = 0.0, rate: float = 1.0) -> None:
        super().__init__(inputs, outputs, bias, rate)
        self.in_features = inputs
        self.out_features = outputs


class Holder(nn.Module):
    """Keeps tensors under the names that the published files give them."""

    def __init__(self, **parameters: Tensor) -> None:
        super().__init__()
        for name, value in parameters.items():
            self.register_parameter(name, nn.Parameter(value))


class ModulatedKernel(nn.Module):
    """A convolution's weights, and the layer that turns a code into a scale for each input channel."""

    def __init__(self, inputs: int, outputs: int, side: int, style_dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(1, outputs, inputs, side, side))
        self.modulation = StyleLinear(style_dim, inputs, bias=1.0)
        self.scale = 1 / math.sqrt(inputs * side**2)

    def forward(self, code: Tensor) -> Tensor:
        scales: Tensor = self.modulation(code)
        return scales * self.scale


class StyleLayer(nn.Module):
    """Modulate, convolve, demodulate, add noise, activate.

    Scaling the activations gives what per-sample weights would, with one ordinary convolution for the batch.
    """

    blur: Tensor

    def __init__(
        self, inputs: int, outputs: int, style_dim: int, doubles: bool, limit: float | None = None
    ) -> None:
        super().__init__()
        self.conv = ModulatedKernel(inputs, outputs, 3, style_dim)
        self.noise = Holder(weight=torch.zeros(1))
        self.activate = Holder(bias=torch.zeros(outputs))
        self.doubles = doubles
        self.limit = limit
        self.is_differentiated_twice = False
        self.register_buffer("blur", blur_kernel().repeat(outputs, 1, 1, 1), persistent=False)

    def forward(self, features: Tensor, code: Tensor, noise: Tensor) -> Tensor:
        weight = self.conv.weight[0]
        scales = self.conv(code)
        with full_precision(code):
            # A positive gain can come before a leaky ReLU. Applying it here saves a pass over the features.
            gains = GAIN * torch.rsqrt(functional.linear(scales.square(), weight.square().sum((2, 3))) + 1e-8)
        features = features * scales.to(features.dtype)[:, :, None, None]
        if self.doubles:
            features = functional.conv_transpose2d(features, weight.transpose(0, 1), stride=2)
            if self.is_differentiated_twice:
                features = Blur.apply(features, self.blur, 1)
            else:
                features = functional.conv2d(features, self.blur, padding=1, groups=len(self.blur))
        else:
            features = functional.conv2d(features, weight, padding=1)
        features = features * gains.to(features.dtype)[:, :, None, None]
        # Adding float32 to half precision would copy the features to float32 and back.
        features += (GAIN * self.activate.get_parameter("bias")[:, None, None]).to(features.dtype)
        features += (GAIN * self.noise.get_parameter("weight") * noise).to(features.dtype)
        return clamped(functional.leaky_relu_(features, SLOPE), self.limit)


class ToRGB(nn.Module):
    """Adds this resolution's contribution to the doubled image so far."""

    blur: Tensor

    def __init__(self, inputs: int, style_dim: int, limit: float | None = None) -> None:
        super().__init__()
        self.limit = limit
        self.conv = ModulatedKernel(inputs, 3, 1, style_dim)
        self.bias = nn.Parameter(torch.zeros(1, 3, 1, 1))
        self.register_buffer("blur", blur_kernel().repeat(3, 1, 1, 1), persistent=False)

    def forward(self, features: Tensor, code: Tensor, coarser: Tensor | None = None) -> Tensor:
        # With three outputs, scaling the matrix is far less work than scaling the features.
        matrix = self.conv(code)[:, :, None] * self.conv.weight.view(3, -1).T
        pixels = features.permute(0, 2, 3, 1).flatten(1, 2) @ matrix
        image = clamped(pixels.mT.unflatten(2, features.shape[2:]).contiguous() + self.bias, self.limit)
        if coarser is None:
            return image
        with full_precision(image):
            return image + functional.conv_transpose2d(coarser, self.blur, stride=2, padding=1, groups=3)
