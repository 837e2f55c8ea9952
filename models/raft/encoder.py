"""torchvision's RAFT encoders, with any number of input channels and cheaper normalisation."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torchvision.models.optical_flow.raft import BottleneckBlock, FeatureEncoder, ResidualBlock
from torchvision.ops import Conv2dNormActivation


class InstanceNorm(nn.Module):
    """Instance normalisation without parameters. It may overwrite its input."""

    def __init__(self, _channels: int) -> None:
        super().__init__()

    def forward(self, features: Tensor) -> Tensor:
        if features.is_cpu and not torch.compiler.is_exporting():
            # The same function, but its CPU kernel works in channels-last rather than copying to NCHW.
            # That kernel takes the variance in one pass, which is only accurate for centred values.
            centred = features.sub_(features.detach().mean((2, 3), keepdim=True))
            return functional.group_norm(centred, features.shape[1])
        return functional.instance_norm(features).contiguous(memory_format=torch.channels_last)


class ConvUnit(nn.Sequential):
    """A convolution, then perhaps a norm and a ReLU. A BatchNorm that is not learning is folded in."""

    def forward(self, features: Tensor) -> Tensor:
        conv, *rest = self
        assert isinstance(conv, nn.Conv2d)
        weight, bias, stride = conv.weight, conv.bias, conv.stride
        if conv.kernel_size == (1, 1) and stride == (2, 2):
            # In torch 2.14 on the CPU, a narrow strided 1 x 1 convolution's backward corrupts memory.
            features, stride = features[:, :, ::2, ::2].contiguous(memory_format=torch.channels_last), (1, 1)
        if rest and isinstance(norm := rest[0], _BatchNorm) and not norm.training:
            assert norm.running_mean is not None and norm.running_var is not None
            gain = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
            weight, bias = weight * gain[:, None, None, None], norm.bias - norm.running_mean * gain
            rest = rest[1:]
        features = functional.conv2d(features, weight, bias, stride, conv.padding)
        for layer in rest:
            features = layer(features)
        return features


BLOCKS = {"residual": ResidualBlock, "bottleneck": BottleneckBlock}
NORMS = {"instance": InstanceNorm, "batch": nn.BatchNorm2d, "none": None}


def build_encoder(channels: int, block: str, widths: Sequence[int], norm: str, stride: int) -> nn.Module:
    """Return an encoder that reduces images by `stride`. The last of the five `widths` is its output's."""
    encoder: nn.Module = FeatureEncoder(
        block=BLOCKS[block], layers=widths, strides=(2, 1, 2, stride // 4), norm_layer=NORMS[norm]
    )
    stem = nn.Conv2d(channels, widths[0], 7, stride=2, padding=3)
    nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
    encoder.set_submodule("convnormrelu.0", stem)
    if stride == 4 and widths[2] != widths[3]:
        # torchvision projects a block's shortcut only where the block has a stride.
        shortcut = Conv2dNormActivation(
            widths[2], widths[3], 1, norm_layer=NORMS[norm], activation_layer=None
        )
        encoder.set_submodule("layer3.0.downsample", shortcut)
    for name, unit in list(encoder.named_modules()):
        if isinstance(unit, Conv2dNormActivation):
            if norm != "none":
                # The norm cancels this bias, so its gradient is rounding noise, which Adam would amplify.
                unit[0].bias = None
            encoder.set_submodule(name, ConvUnit(*unit))
    return encoder
