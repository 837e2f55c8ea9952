"""The improved-residual (IR) trunk and the face embedding of Deng et al., "ArcFace" (2019)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval

WIDTHS = (64, 128, 256, 512)
DEPTHS = (3, 4, 14, 3)
SE_REDUCTION = 16
FACE_SIZE = 112
ARCFACE_SOURCE = "model_ir_se50.pth, which the README of github.com/eladrich/pixel2style2pixel links to"


class SqueezeExcitation(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        narrow = max(1, width // SE_REDUCTION)
        self.fc1 = nn.Conv2d(width, narrow, 1, bias=False)
        self.fc2 = nn.Conv2d(narrow, width, 1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return features * torch.sigmoid(self.fc2(self.fc1(features.mean((2, 3), keepdim=True)).relu()))


class IRUnit(nn.Module):
    """A residual unit that starts with BatchNorm and has no activation after the sum."""

    def __init__(self, inputs: int, width: int, stride: int, excite: bool) -> None:
        super().__init__()
        self.stride = stride
        self.shortcut_layer = None
        if inputs != width:
            self.shortcut_layer = nn.Sequential(
                nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width)
            )
        self.res_layer = nn.Sequential(
            nn.BatchNorm2d(inputs),
            nn.Conv2d(inputs, width, 3, 1, 1, bias=False),
            nn.PReLU(width),
            nn.Conv2d(width, width, 3, stride, 1, bias=False),
            nn.BatchNorm2d(width),
        )
        if excite:
            self.res_layer.append(SqueezeExcitation(width))

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.res_layer(features)
        if self.stride > 1:
            features = features[:, :, :: self.stride, :: self.stride]
        if self.shortcut_layer is not None:
            features = self.shortcut_layer(features)
        return residual + features


def ir_stem(width: int, channels: int = 3) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width), nn.PReLU(width)
    )


def ir_body(widths: Sequence[int], depths: Sequence[int], excite: bool) -> nn.Sequential:
    """Stages that each halve the side in their first unit."""
    body = nn.Sequential()
    inputs = widths[0]
    for width, depth in zip(widths, depths, strict=True):
        for index in range(depth):
            body.append(IRUnit(inputs, width, 1 if index else 2, excite))
            inputs = width
    return body


class ArcFace(nn.Module):
    """IR-SE-50: aligned 112 x 112 faces in -1..1 to unit vectors of 512."""

    def __init__(self) -> None:
        super().__init__()
        self.input_layer = ir_stem(WIDTHS[0])
        self.body = ir_body(WIDTHS, DEPTHS, excite=True)
        self.output_layer = nn.Sequential(
            nn.BatchNorm2d(WIDTHS[-1]),
            nn.Identity(),  # the place of a dropout layer, which keeps the published file's numbering
            nn.Flatten(),
            nn.Linear(WIDTHS[-1] * (FACE_SIZE // 16) ** 2, 512),
            nn.BatchNorm1d(512),
        )

    def forward(self, faces: Tensor) -> Tensor:
        return functional.normalize(self.output_layer(self.body(self.input_layer(faces))).float())

    def fold_batch_norms(self) -> None:
        """Merge each BatchNorm into the layer before it. Those that precede a padded convolution stay."""
        for chain in [each for each in self.eval().modules() if isinstance(each, nn.Sequential)]:
            for index in range(len(chain) - 1):
                layer = chain[index]
                norm = chain[index + 1]
                if isinstance(layer, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    chain[index] = fuse_conv_bn_eval(layer, norm)
                    chain[index + 1] = nn.Identity()
                elif isinstance(layer, nn.Linear) and isinstance(norm, nn.BatchNorm1d):
                    chain[index] = fuse_linear_bn_eval(layer, norm)
                    chain[index + 1] = nn.Identity()
