"""The Unity HRNet: a HigherHRNet with bottleneck blocks and sigmoid heatmaps at strides 4 and 2.

Attribute names follow the published checkpoints.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.core.arguments import RemembersArguments
from taskzoo.core.bounds import Depth, DepthOrZero, Width, bounded
from taskzoo.errors import UserError
from taskzoo.models.folding import conv_norm
from taskzoo.models.hrnet.fine_tuning import carry_over

SIZE_MULTIPLE = 32
EXPANSION = 4


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


class ConvNorm(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1, relu: bool = True) -> None:
        super().__init__(_conv(inputs, outputs, kernel, stride), nn.BatchNorm2d(outputs))
        self.relu = relu

    def forward(self, x: Tensor) -> Tensor:
        conv, norm = self
        x = conv_norm(conv, norm, x)
        return x.relu_() if self.relu else x


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        inner = outputs // EXPANSION
        self.conv1 = _conv(inputs, inner, 1)
        self.bn1 = nn.BatchNorm2d(inner)
        self.conv2 = _conv(inner, inner, 3)
        self.bn2 = nn.BatchNorm2d(inner)
        self.conv3 = _conv(inner, outputs, 1)
        self.bn3 = nn.BatchNorm2d(outputs)
        self.downsample = None if inputs == outputs else ConvNorm(inputs, outputs, 1, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        skip = x if self.downsample is None else self.downsample(x)
        x = conv_norm(self.conv1, self.bn1, x).relu_()
        x = conv_norm(self.conv2, self.bn2, x).relu_()
        return conv_norm(self.conv3, self.bn3, x).add_(skip).relu_()


class BasicBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = _conv(width, width, 3)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _conv(width, width, 3)
        self.bn2 = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        inner = conv_norm(self.conv1, self.bn1, x).relu_()
        return conv_norm(self.conv2, self.bn2, inner).add_(x).relu_()


class ExchangeModule(nn.Module):
    """Runs each resolution's branch, then adds all branches into each of the first `outputs` of them."""

    def __init__(self, widths: Sequence[int], blocks: int, outputs: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(*(Bottleneck(width, width) for _ in range(blocks))) for width in widths
        )
        self.fuse_layers = nn.ModuleList(
            nn.ModuleList(self._link(widths, source, target) for source in range(len(widths)))
            for target in range(outputs)
        )

    @staticmethod
    def _link(widths: Sequence[int], source: int, target: int) -> nn.Module:
        width = widths[source]
        if source == target:
            return nn.Identity()
        if source > target:
            return ConvNorm(width, widths[target], 1, relu=False)
        halvings = [ConvNorm(width, width, 3, 2) for _ in range(target - source - 1)]
        return nn.Sequential(*halvings, ConvNorm(width, widths[target], 3, 2, relu=False))

    def forward(self, *features: Tensor) -> tuple[Tensor, ...]:
        branches = [branch(x) for branch, x in zip(self.branches, features, strict=True)]
        outputs = []
        for target, links in enumerate(self.fuse_layers):
            terms: list[Tensor] = [link(x) for link, x in zip(links.children(), branches, strict=True)]
            # Summing from the coarsest up needs one full-size upsampling instead of one per branch.
            total = terms.pop()
            while terms:
                if len(terms) > target:
                    total = functional.interpolate(total, scale_factor=2, mode="nearest")
                # Sums are taken in place, except in the branch's own tensor, which other outputs still read.
                total = terms.pop().add_(total) if total is branches[target] else total.add_(terms.pop())
            outputs.append(total.relu_())
        return tuple(outputs)


class HRNet(nn.Module, RemembersArguments):
    """Maps pixel / 255 - 0.5 to one heatmap per keypoint, at a quarter and at half of the input's size.

    Args:
        keypoint_count: The number of heatmaps. The data sets it.
        in_channels: 3, or 9 with `task.neighbour_offset`. The data sets it.
        widths: The channels of each of 2 to 4 branches, from stride 4 on. Each is a multiple of 4. Lower them
            for a smaller network.
        stage_modules: The depth of each stage, in exchange modules. It has one entry fewer than `widths`.
        branch_blocks: The bottleneck blocks of each branch in an exchange module.
        stem_width: The channels of the two strided convolutions at the start.
        stem_blocks: The bottleneck blocks between those and the first stage.
        head_width: The channels of the head that makes the finer heatmaps.
        head_blocks: The residual blocks of that head.
        init_std: The standard deviation of every convolution's starting weights.
        init_confidence: The value of every heatmap cell before training.
    """

    @bounded("model")
    def __init__(
        self,
        keypoint_count: Width,
        in_channels: Width = 3,
        widths: Sequence[Width] = (128, 256, 512, 1024),
        stage_modules: Sequence[Depth] = (1, 4, 3),
        branch_blocks: Depth = 4,
        stem_width: Width = 64,
        stem_blocks: Depth = 4,
        head_width: Width = 64,
        head_blocks: DepthOrZero = 4,
        init_std: Annotated[float, Field(gt=0, le=10)] = 0.001,
        init_confidence: Annotated[float, Field(gt=0, lt=1)] = 0.02,
    ) -> None:
        super().__init__()
        _check_shape(widths, stage_modules)
        self.keypoint_count = keypoint_count
        self.in_channels = in_channels
        self.stages = len(stage_modules)

        trunk = stem_width * EXPANSION
        self.conv1 = _conv(in_channels, stem_width, 3, 2)
        self.bn1 = nn.BatchNorm2d(stem_width)
        self.conv2 = _conv(stem_width, stem_width, 3, 2)
        self.bn2 = nn.BatchNorm2d(stem_width)
        self.layer1 = nn.Sequential(
            *(Bottleneck(trunk if n else stem_width, trunk) for n in range(stem_blocks))
        )
        for branch, count in enumerate(stage_modules, start=1):
            parent = trunk if branch == 1 else widths[branch - 1]
            kept = [ConvNorm(trunk, widths[0], 3) if branch == 1 else nn.Identity() for _ in range(branch)]
            new = nn.Sequential(ConvNorm(parent, widths[branch], 3, 2))
            outputs = [branch + 1] * (count - 1) + [1 if branch == self.stages else branch + 1]
            modules = (ExchangeModule(widths[: branch + 1], branch_blocks, each) for each in outputs)
            self.add_module(f"transition{branch}", nn.ModuleList([*kept, new]))
            self.add_module(f"stage{branch + 1}", nn.ModuleList(modules))

        self.final_layers = nn.ModuleList(
            nn.Conv2d(width, keypoint_count, 3, padding=1) for width in (widths[0], head_width)
        )
        upsample = nn.Sequential(
            nn.ConvTranspose2d(widths[0] + keypoint_count, head_width, 2, 2, bias=False),
            nn.BatchNorm2d(head_width),
            nn.ReLU(inplace=True),
        )
        refine = (nn.Sequential(BasicBlock(head_width)) for _ in range(head_blocks))
        self.deconv_layers = nn.ModuleList([nn.Sequential(upsample, *refine)])

        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                nn.init.normal_(module.weight, std=init_std)
                if module.bias is not None:
                    nn.init.constant_(module.bias, math.log(init_confidence / (1 - init_confidence)))

    def blocks(self) -> list[nn.Module]:
        repeated = (module for module in self.modules() if isinstance(module, ExchangeModule | BasicBlock))
        return [*self.layer1, *repeated]

    def adapt_keypoints(
        self, state: Mapping[str, Tensor], old: Sequence[str], new: Sequence[str]
    ) -> dict[str, Tensor]:
        """Fit `state`, which learnt the keypoints `old`, to this network, whose keypoints are `new`."""
        return carry_over(state, old, self.state_dict(), new)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        if not torch.compiler.is_compiling() and any(side % SIZE_MULTIPLE for side in image.shape[-2:]):
            raise UserError(
                f"HRNet got an image of {image.shape[-2]} x {image.shape[-1]} px. "
                f"Pad both sides to multiples of {SIZE_MULTIPLE}."
            )
        # The activations stay channels-last from here on. The weights keep the layout that every
        # strategy can flatten and every file format can store.
        x = image.contiguous(memory_format=torch.channels_last)
        x = conv_norm(self.conv1, self.bn1, x).relu_()
        x = conv_norm(self.conv2, self.bn2, x).relu_()
        features = (self.layer1(x),)
        for branch in range(1, self.stages + 1):
            links = self.get_submodule(f"transition{branch}").children()
            features = tuple(link(x) for link, x in zip(links, (*features, features[-1]), strict=True))
            for module in self.get_submodule(f"stage{branch + 1}").children():
                features = module(*features)
        # In half precision the sigmoid's tails, which are most of a heatmap, would round away.
        quarter = self.final_layers[0](features[0]).float().sigmoid()
        x = self.deconv_layers[0](torch.cat([features[0], quarter.to(features[0].dtype)], 1))
        return quarter, self.final_layers[1](x).float().sigmoid()


def _check_shape(widths: Sequence[int], stage_modules: Sequence[int]) -> None:
    if not 2 <= len(widths) <= 4 or any(width % EXPANSION for width in widths):
        raise UserError(f"model.widths={list(widths)} must list 2 to 4 multiples of {EXPANSION}.")
    if len(stage_modules) != len(widths) - 1:
        raise UserError(
            f"model.stage_modules={list(stage_modules)} must list {len(widths) - 1} positive count(s): "
            "one for each of model.widths after the first."
        )
