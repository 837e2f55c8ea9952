"""torchvision's RAFT encoders, with any number of input channels and cheaper normalisation."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.optical_flow.raft import BottleneckBlock, FeatureEncoder, ResidualBlock
from torchvision.ops import Conv2dNormActivation

from taskzoo.models.folding import conv_norm


class InstanceNorm(nn.Module):
    """Instance normalisation without parameters, which keeps the layout of its input."""

    def __init__(self, _channels: int) -> None:
        super().__init__()

    def forward(self, features: Tensor) -> Tensor:
        normalised = functional.instance_norm(features)  # always NCHW
        if features.is_contiguous():
            return normalised
        return normalised.contiguous(memory_format=torch.channels_last)


class ConvUnit(nn.Sequential):
    """A convolution, then perhaps a norm and a ReLU. A frozen BatchNorm is folded into the convolution."""

    #: The input is subsampled by this much first, in place of a 1 x 1 convolution's stride.
    step = 1

    def forward(self, features: Tensor) -> Tensor:
        conv, *rest = self
        if self.step > 1:
            features = functional.avg_pool2d(features, 1, self.step)  # a slice that keeps the layout
        features = conv_norm(conv, rest[0], features) if rest else conv(features)
        for layer in rest[1:]:
            features = layer(features)
        return features


LAYERS = ("layer1", "layer2", "layer3")
BLOCKS = {"residual": ResidualBlock, "bottleneck": BottleneckBlock}
NORMS = {"instance": InstanceNorm, "batch": nn.BatchNorm2d, "none": None}


def build_encoder(
    channels: int,
    block: str,
    widths: Sequence[int],
    norm: str,
    stride: int,
    depths: Sequence[int] = (2, 2, 2),
) -> nn.Module:
    """Return an encoder that reduces images by `stride`, with `depths` blocks in its three layers.

    The last of the five `widths` is its output's.
    """
    encoder: nn.Module = FeatureEncoder(
        block=BLOCKS[block], layers=widths, strides=(2, 1, 2, stride // 4), norm_layer=NORMS[norm]
    )
    for layer, depth, width in zip(LAYERS, depths, widths[1:4], strict=True):
        blocks = list(encoder.get_submodule(layer).children())[:depth]
        blocks += [_further_block(block, width, norm) for _ in range(depth - len(blocks))]
        encoder.set_submodule(layer, nn.Sequential(*blocks))
    stem = nn.Conv2d(channels, widths[0], 7, stride=2, padding=3)
    nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
    encoder.set_submodule("convnormrelu.0", stem)
    if stride == 4 and widths[2] != widths[3]:
        # torchvision projects a block's shortcut only where the block has a stride.
        shortcut = Conv2dNormActivation(
            widths[2], widths[3], 1, norm_layer=NORMS[norm], activation_layer=None
        )
        encoder.set_submodule("layer3.0.downsample", shortcut)
    for name, original in list(encoder.named_modules()):
        if isinstance(original, Conv2dNormActivation):
            unit = ConvUnit(*original)
            conv = original[0]
            if norm != "none":
                # The norm cancels this bias, so its gradient is rounding noise, which Adam would amplify.
                conv.bias = None
            if conv.kernel_size == (1, 1):
                # In torch 2.14 on the CPU, a narrow strided 1 x 1 convolution's backward corrupts memory.
                unit.step = conv.stride[0]
                conv.stride = (1, 1)
            encoder.set_submodule(name, unit)
    return encoder


def _further_block(block: str, width: int, norm: str) -> nn.Module:
    """Return a block that starts as torchvision starts the two of each layer."""
    further: nn.Module = BLOCKS[block](width, width, norm_layer=NORMS[norm])
    for module in further.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return further


def encoder_blocks(encoder: nn.Module) -> list[nn.Module]:
    return [block for layer in LAYERS for block in encoder.get_submodule(layer).children()]
