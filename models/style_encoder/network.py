"""The feature-pyramid encoder of Richardson et al., "Encoding in Style" (pSp, 2021)."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.resnet import BasicBlock

from taskzoo.core.arguments import RemembersArguments
from taskzoo.core.bounds import Depth, Width, bounded
from taskzoo.errors import UserError
from taskzoo.models.arcface import DEPTHS, WIDTHS, ir_body, ir_stem
from taskzoo.models.style_encoder.trunks import TRUNK_STARTS
from taskzoo.models.stylegan2.layers import EqualisedLinear

TRUNK_STRIDE = 16
Trunk = Literal["ir", "ir_se", "resnet"]
InputSize = Annotated[int, Field(ge=1, le=16_384)]

INITIALISERS: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": partial(nn.init.normal_, std=0.02),
    "xavier": partial(nn.init.xavier_normal_, gain=0.02),
    "xavier_uniform": nn.init.xavier_uniform_,
    "kaiming": nn.init.kaiming_normal_,
    "orthogonal": partial(nn.init.orthogonal_, gain=0.02),
}


def _halvings(side: int) -> int:
    return max(1, math.ceil(math.log2(side)))


class StyleHead(nn.Module):
    """Halves one level of the pyramid down to a single pixel, and turns that into one style."""

    def __init__(self, width: int, side: int, style_dim: int) -> None:
        super().__init__()
        self.convs = nn.Sequential()
        for _ in range(_halvings(side)):
            self.convs.extend([nn.Conv2d(width, width, 3, 2, 1), nn.LeakyReLU(0.01)])
        self.linear = EqualisedLinear(width, style_dim)

    def forward(self, features: Tensor) -> Tensor:
        style: Tensor = self.linear(self.convs(features).flatten(1))
        return style


def resnet_body(widths: Sequence[int], depths: Sequence[int]) -> nn.Sequential:
    """ResNet's basic blocks; every stage but the first halves the side."""
    body = nn.Sequential()
    inputs = widths[0]
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        if stage:
            shortcut = nn.Sequential(nn.Conv2d(inputs, width, 1, 2, bias=False), nn.BatchNorm2d(width))
            body.append(BasicBlock(inputs, width, 2, shortcut))
        body.extend(BasicBlock(width, width) for _ in range(depth - bool(stage)))
        inputs = width
    return body


class StyleEncoder(nn.Module, RemembersArguments):
    """Maps RGB images in -1..1 to N x `n_styles` x `style_dim` codes.

    Args:
        trunk: `ir` for improved residual units, `ir_se` for those with squeeze-excitation, or `resnet`.
        widths: The channels of the trunk's four stages.
        depths: The units in each of those stages.
        input_size: The longest side of an image that it takes. Raise it with `task.image_size`.
        n_styles: How many styles it gives. A run reads this from the generator.
        style_dim: The length of each style. A run reads this from the generator.
    """

    channels: ClassVar[int] = 3
    #: The first style read from the middle level of the pyramid, and from the fine one.
    level_starts: ClassVar[tuple[int, ...]] = (3, 7)
    latent_avg: Tensor

    @bounded("model")
    def __init__(
        self,
        trunk: Trunk = "ir",
        widths: Sequence[Width] = WIDTHS,
        depths: Sequence[Depth] = DEPTHS,
        input_size: InputSize = 256,
        n_styles: Depth = 18,
        style_dim: Width = 512,
    ) -> None:
        super().__init__()
        for key, values in (("widths", widths), ("depths", depths)):
            if len(values) != 4:
                raise UserError(f"model.{key}={list(values)} must be four positive numbers, one per stage.")
        self.trunk = trunk
        self.input_size = input_size
        self.n_styles = n_styles
        self.style_dim = style_dim
        if trunk == "resnet":
            self.conv1 = nn.Conv2d(self.channels, widths[0], 7, 2, 3, bias=False)
            self.bn1 = nn.BatchNorm2d(widths[0])
            self.relu = nn.PReLU(widths[0])
            self.body = resnet_body(widths, depths)
        else:
            self.input_layer = ir_stem(widths[0], self.channels)
            self.body = ir_body(widths, depths, excite=trunk == "ir_se")
        self.stage_ends = list(accumulate(depths))
        self.levels = [sum(style >= start for start in self.level_starts) for style in range(n_styles)]
        self.styles = nn.ModuleList(
            StyleHead(widths[3], math.ceil(input_size * 2**level / TRUNK_STRIDE), style_dim)
            for level in self.levels
        )
        #: In images up to this side, the last convolution of a head gets a single row or column.
        self.one_pixel_side = TRUNK_STRIDE * 2 ** (_halvings(math.ceil(input_size / TRUNK_STRIDE)) - 1)
        # A small generator has no styles for the finer levels, whose layers would then get no gradient.
        self.latlayer1 = nn.Conv2d(widths[2], widths[3], 1) if self.levels[-1] >= 1 else None
        self.latlayer2 = nn.Conv2d(widths[1], widths[3], 1) if self.levels[-1] >= 2 else None
        self.register_buffer("latent_avg", torch.zeros(n_styles, style_dim))
        #: False once saved weights are loaded, after which nothing may initialise this encoder again.
        self.is_new = True

    def forward(self, image: Tensor) -> Tensor:
        return self.offsets(image) + self.latent_avg

    def offsets(self, image: Tensor) -> Tensor:
        """Return the heads' outputs, N x `n_styles` x `style_dim`."""
        if image.ndim != 4 or image.shape[1] != self.channels or max(image.shape[2:]) > self.input_size:
            raise UserError(
                f"This encoder takes N x {self.channels} x H x W images of at most {self.input_size} px a side "
                f"(model.input_size), not {' x '.join(map(str, image.shape))}. Resize them first."
            )
        if image.is_cpu and torch.is_autocast_enabled("cpu") and min(image.shape[2:]) <= self.one_pixel_side:
            # In bfloat16, oneDNN leaves garbage in the weight gradient of a strided convolution of one pixel.
            with torch.autocast("cpu", enabled=False):
                return self.offsets(image.float())
        # In float32 on a CPU, a narrow strided 1 x 1 convolution's backward corrupts memory in channels-last.
        is_unsafe = image.is_cpu and not torch.is_autocast_enabled("cpu")
        image = image.contiguous(memory_format=torch.contiguous_format if is_unsafe else torch.channels_last)
        features = (
            self.relu(self.bn1(self.conv1(image))) if self.trunk == "resnet" else self.input_layer(image)
        )
        stages = []
        for done, unit in enumerate(self.body, 1):
            features = unit(features)
            if done in self.stage_ends:
                stages.append(features)
        pyramid = [stages[3]]
        for lateral, stage in ((self.latlayer1, stages[2]), (self.latlayer2, stages[1])):
            if lateral is not None:
                above = functional.interpolate(
                    pyramid[-1], stage.shape[2:], mode="bilinear", align_corners=True
                )
                pyramid.append(lateral(stage) + above)
        styles = [head(pyramid[level]) for head, level in zip(self.styles, self.levels, strict=True)]
        return torch.stack(styles, 1)

    def blocks(self) -> list[nn.Module]:
        return [*self.body, *self.styles]

    @torch.no_grad()
    def initialise(self, scheme: str) -> None:
        """Redraw convolutions and BatchNorm. The heads' equalised layers must stay at unit scale."""
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                INITIALISERS[scheme](layer.weight)
            elif isinstance(layer, nn.BatchNorm2d):
                layer.weight.normal_(1.0, 0.02)
            else:
                continue
            if layer.bias is not None:
                layer.bias.zero_()

    def load_trunk(self, source: str, file: str | Path | None) -> None:
        """Start the trunk from `arcface` or `imagenet` weights. Without a `file`, the latter are downloaded."""
        start = TRUNK_STARTS[source]
        if self.trunk != start.trunk:
            raise UserError(
                f"task.trunk_start={source} does not fit model.trunk={self.trunk}. "
                f"Use model={start.model_option}, or task.trunk_start=random."
            )
        start.load(self._trunk_as_published(), file)

    def _trunk_as_published(self) -> nn.Module:
        """Return the trunk's layers under the names that ArcFace's or torchvision's files give them."""
        if self.trunk != "resnet":
            return nn.ModuleDict({"input_layer": self.input_layer, "body": self.body})
        layers = nn.ModuleDict({"conv1": self.conv1, "bn1": self.bn1})
        for stage, (start, end) in enumerate(pairwise([0, *self.stage_ends]), 1):
            layers[f"layer{stage}"] = nn.Sequential(*self.body[start:end])
        return layers

    def start_from(self, average: Tensor) -> None:
        """From now on, give codes as offsets from the generator's `average`."""
        self.latent_avg.copy_(average)

    def code_shape(self, state: Mapping[str, Tensor]) -> Sequence[int] | None:
        """Return the number and length of the styles that `state` gives, or None if it is another network's."""
        return state["latent_avg"].shape if "latent_avg" in state else None

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.is_new = False
        super()._load_from_state_dict(*args, **kwargs)
