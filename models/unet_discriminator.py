"""Real-ESRGAN's discriminator (Wang et al. 2021). Attribute names are the keys of its published files."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.errors import UserError

SLOPE = 0.2
#: Three halvings must leave a pixel.
SMALLEST_SIDE = 8
#: The power iterations of each step. The authors make one in each of their three calls.
ITERATIONS = 3
EDGE_GAIN = 20


class SpectralConv(nn.Module):
    """A convolution without bias, divided by its largest singular value.

    It has the tensors of `torch.nn.utils.spectral_norm`, but refines its estimate when told to and not at each call.
    """

    weight_u: Tensor
    weight_v: Tensor

    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.stride = stride
        self.weight_orig = nn.Parameter(nn.Conv2d(inputs, outputs, kernel).weight.detach())
        self.register_buffer("weight_u", torch.randn(outputs))
        self.register_buffer("weight_v", torch.empty(inputs * kernel**2))
        self.refine()

    @torch.no_grad()
    def refine(self) -> None:
        matrix = self.weight_orig.flatten(1)
        for _ in range(ITERATIONS):
            self.weight_v.copy_(functional.normalize(matrix.T @ self.weight_u, dim=0))
            self.weight_u.copy_(functional.normalize(matrix @ self.weight_v, dim=0))

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            norm = self.weight_u @ self.weight_orig.flatten(1) @ self.weight_v
        return functional.conv2d(features, self.weight_orig / norm, stride=self.stride, padding=1)


class UNetDiscriminator(nn.Module):
    """Gives a logit for each pixel of N x C x H x W images in 0..1, whose sides are at least 8.

    Args:
        channels: The channels of the images.
        width: The channels of the outermost layers. They double at each of three levels.
    """

    def __init__(self, channels: int = 3, width: int = 64) -> None:
        super().__init__()
        self.conv0 = nn.Conv2d(channels, width, 3, padding=1)
        self.conv1 = SpectralConv(width, 2 * width, 4, stride=2)
        self.conv2 = SpectralConv(2 * width, 4 * width, 4, stride=2)
        self.conv3 = SpectralConv(4 * width, 8 * width, 4, stride=2)
        self.conv4 = SpectralConv(8 * width, 4 * width)
        self.conv5 = SpectralConv(4 * width, 2 * width)
        self.conv6 = SpectralConv(2 * width, width)
        self.conv7 = SpectralConv(width, width)
        self.conv8 = SpectralConv(width, width)
        self.conv9 = nn.Conv2d(width, 1, 3, padding=1)
        self._start_with_edge_filters(width // 2)

    @torch.no_grad()
    def _start_with_edge_filters(self, count: int) -> None:
        """Make some first filters blind to brightness and strong in detail, which is where a fake gives itself away.

        No normalised layer can amplify, so from torch's own start it takes hundreds of steps to notice blur.
        """
        filters = self.conv0.weight[:count]
        filters.sub_(filters.mean((2, 3), keepdim=True)).mul_(EDGE_GAIN)
        assert self.conv0.bias is not None
        self.conv0.bias[:count] = 0

    def begin_step(self) -> None:
        for layer in self.children():
            if isinstance(layer, SpectralConv):
                layer.refine()

    def forward(self, image: Tensor) -> Tensor:
        if (side := min(image.shape[2:])) < SMALLEST_SIDE:
            raise UserError(
                f"The discriminator needs targets of {SMALLEST_SIDE} px or more, not {side}. Raise data.patch_size."
            )
        features = _activated(self.conv0, image.contiguous(memory_format=torch.channels_last))
        skips = []
        for conv in (self.conv1, self.conv2, self.conv3):
            skips.append(features)
            features = _activated(conv, features)
        for conv, skip in zip((self.conv4, self.conv5, self.conv6), reversed(skips), strict=True):
            features = (
                _activated(conv, functional.interpolate(features, skip.shape[2:], mode="bilinear")) + skip
            )
        logits: Tensor = self.conv9(_activated(self.conv8, _activated(self.conv7, features)))
        return logits


def _activated(conv: nn.Module, features: Tensor) -> Tensor:
    return functional.leaky_relu_(conv(features), SLOPE)
