"""The UNet of DDPM and Improved DDPM, with an optional class or image as its condition."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.core.arguments import RemembersArguments
from taskzoo.core.bounds import BelowOne, Depth, Width, bounded
from taskzoo.errors import UserError, check_choice
from taskzoo.models.attention import fused_attention
from taskzoo.models.cpu.dropout import Dropout
from taskzoo.models.denoisers import (
    ClassCount,
    ConditionChannels,
    TimeScale,
    adapt_optional_table,
    check_sides,
    with_condition,
)
from taskzoo.models.unet.diffusers_layout import stock_unet


@dataclass(frozen=True)
class BlockStyle:
    """What all blocks of one network share."""

    embedding_width: int
    heads: int
    head_width: int | None
    groups: int
    norm_eps: float
    dropout: float
    scale_shift: bool

    def norm(self, width: int) -> nn.GroupNorm:
        return nn.GroupNorm(self.groups, width, eps=self.norm_eps)


def _start_at_zero(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)


class Residual(nn.Module):
    """Two convolutions, with the time added, or applied as a scale and shift, between them."""

    def __init__(self, in_width: int, width: int, style: BlockStyle) -> None:
        super().__init__()
        self.scale_shift = style.scale_shift
        self.norm1 = style.norm(in_width)
        self.conv1 = nn.Conv2d(in_width, width, 3, padding=1)
        self.time = nn.Linear(style.embedding_width, 2 * width if style.scale_shift else width)
        self.norm2 = style.norm(width)
        self.dropout = Dropout(style.dropout)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)
        self.skip = nn.Identity() if in_width == width else nn.Conv2d(in_width, width, 1)
        _start_at_zero(self.conv2)

    def forward(self, features: Tensor, embedding: Tensor) -> Tensor:
        hidden = self.conv1(functional.silu(self.norm1(features)))
        time = self.time(embedding)[:, :, None, None]
        if self.scale_shift:
            scale, shift = time.chunk(2, dim=1)
            hidden = self.norm2(hidden) * (1 + scale) + shift
        else:
            hidden = self.norm2(hidden + time)
        result: Tensor = self.conv2(self.dropout(functional.silu(hidden))) + self.skip(features)
        return result


class Attention(nn.Module):
    """Self-attention over pixels. The rows of `qkv` are ordered (head, q/k/v, channel)."""

    def __init__(self, width: int, style: BlockStyle) -> None:
        super().__init__()
        self.heads = width // style.head_width if style.head_width else style.heads
        self.norm = style.norm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        _start_at_zero(self.out)

    def forward(self, features: Tensor) -> Tensor:
        batch, width, rows, columns = features.shape
        packed = self.qkv(self.norm(features).permute(0, 2, 3, 1))
        packed = packed.reshape(batch, rows * columns, self.heads, 3, width // self.heads)
        query, key, value = (part.transpose(1, 2) for part in packed.unbind(3))
        mixed = fused_attention(query, key, value).transpose(1, 2)
        update: Tensor = self.out(mixed.reshape(batch, rows, columns, width))
        return features + update.permute(0, 3, 1, 2)


class Downsample(nn.Conv2d):
    """A stride-2 convolution, padded on all sides or on the right and bottom only."""

    def __init__(self, width: int, symmetric: bool) -> None:
        super().__init__(width, width, 3, stride=2, padding=int(symmetric))
        self.symmetric = symmetric

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features if self.symmetric else functional.pad(features, (0, 1, 0, 1)))


class Upsample(nn.Conv2d):
    """Nearest-neighbour doubling and then a 3 x 3 convolution, in 4/9 of the arithmetic.

    Taps that land on copies of one pixel can be summed first, which leaves a 4 x 4 transposed convolution.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        kernel = functional.pad(self.weight.transpose(0, 1).flip(2, 3), (1, 1, 1, 1))
        kernel = kernel[:, :, 1:] + kernel[:, :, :-1]
        kernel = kernel[:, :, :, 1:] + kernel[:, :, :, :-1]
        return functional.conv_transpose2d(features, kernel, self.bias, stride=2, padding=1)


class Stage(nn.Module):
    """A residual block and optional attention. On the way up it first joins a skip connection."""

    def __init__(self, in_width: int, width: int, attend: bool, style: BlockStyle) -> None:
        super().__init__()
        self.residual = Residual(in_width, width, style)
        self.attention = Attention(width, style) if attend else nn.Identity()

    def forward(self, features: Tensor, embedding: Tensor, skipped: Tensor | None = None) -> Tensor:
        if skipped is not None:
            features = torch.cat([features, skipped], 1)
        result: Tensor = self.attention(self.residual(features, embedding))
        return result


class UNet(nn.Module, RemembersArguments):
    """Predicts a diffusion target, such as the noise, from an image whose sides are multiples of `size_multiple`.

    Args:
        channels: the channels of the image, and of the output.
        widths: the channels of each level. The resolution halves from one level to the next.
        depth: the residual blocks of each level on the way down. The way up has one more.
        attention_levels: the levels, counted from 0, whose blocks have attention. The middle always has it.
        heads: the heads of each attention.
        head_width: if given, each attention has as many heads of this width as fit, instead of `heads`.
        groups: the groups of each GroupNorm. It must divide every width.
        dropout: the share of activations that each residual block drops in training.
        scale_shift: let the time scale and shift a block's features, instead of being added to them.
        num_classes: how many classes there are, which is read off the data. One more label stands for "no class".
        condition_channels: the channels of an image condition, which are read off the data.
        norm_eps: the epsilon of each GroupNorm. Published weights set it.
        sin_first: put the sines of the time's embedding before its cosines. Published weights set it.
        frequency_shift: diffusers' `freq_shift`, for the time's embedding. Published weights set it.
        time_scale: the factor on the time before it is embedded. Published weights set it.
        symmetric_padding: pad all sides before downsampling, not only the right and bottom. Published weights set it.
    """

    frequencies: Tensor

    @bounded("model")
    def __init__(
        self,
        channels: Width = 3,
        widths: Annotated[Sequence[Width], Field(min_length=1, max_length=12)] = (128, 256, 256, 256),
        depth: Depth = 2,
        attention_levels: Sequence[int] = (1,),
        heads: Width = 4,
        head_width: Width | None = None,
        groups: Width = 32,
        dropout: BelowOne = 0.1,
        scale_shift: bool = False,
        num_classes: ClassCount = 0,
        norm_eps: Annotated[float, Field(gt=0, le=1)] = 1e-5,
        sin_first: bool = False,
        frequency_shift: Annotated[float, Field(ge=0)] = 0.0,
        time_scale: TimeScale = 1.0,
        symmetric_padding: bool = True,
        condition_channels: ConditionChannels = 0,
    ) -> None:
        super().__init__()
        style = BlockStyle(4 * widths[0], heads, head_width, groups, norm_eps, dropout, scale_shift)
        _check_shape(widths, attention_levels, style)
        self.channels = channels
        self.condition_channels = condition_channels
        self.time_scale = time_scale
        self.arguments = asdict(style) | {
            "channels": channels,
            "condition_channels": condition_channels,
            "num_classes": num_classes,
            "widths": widths,
            "depth": depth,
            "attention_levels": attention_levels,
            "sin_first": sin_first,
            "frequency_shift": frequency_shift,
            "symmetric_padding": symmetric_padding,
        }
        self.num_classes = num_classes
        self.depth = depth
        self.sin_first = sin_first
        self.size_multiple: int = 2 ** (len(widths) - 1)

        half = widths[0] // 2
        if frequency_shift >= half:
            raise UserError(
                f"model.frequency_shift={frequency_shift} must be below {half}, half the first width."
            )
        exponents = torch.arange(half, dtype=torch.float64) / (half - frequency_shift)
        self.register_buffer("frequencies", (time_scale * 10000**-exponents).float(), persistent=False)
        self.time_in = nn.Linear(2 * half, style.embedding_width)
        self.time_out = nn.Linear(style.embedding_width, style.embedding_width)
        self.class_embedding = nn.Embedding(num_classes + 1, style.embedding_width) if num_classes else None

        self.stem = nn.Conv2d(channels + condition_channels, widths[0], 3, padding=1)
        self.down = nn.ModuleList()
        self.downsample = nn.ModuleList()
        skips = [widths[0]]
        for level, width in enumerate(widths):
            for _ in range(depth):
                self.down.append(Stage(skips[-1], width, level in attention_levels, style))
                skips.append(width)
            if level < len(widths) - 1:
                self.downsample.append(Downsample(width, symmetric_padding))
                skips.append(width)

        current = widths[-1]
        self.middle = nn.ModuleList(Stage(current, current, attend, style) for attend in (True, False))

        self.up = nn.ModuleList()
        self.upsample = nn.ModuleList()
        for level, width in reversed(list(enumerate(widths))):
            for _ in range(depth + 1):
                self.up.append(Stage(current + skips.pop(), width, level in attention_levels, style))
                current = width
            if level:
                self.upsample.append(Upsample(width))

        self.out_norm = style.norm(current)
        self.out_conv = nn.Conv2d(current, channels, 3, padding=1)
        _start_at_zero(self.out_conv)

    def idle_arguments(self) -> dict[str, str]:
        cause = "model.head_width replaces it. Leave one of the two out."
        return {"heads": cause} if self.arguments["head_width"] else {}

    def blocks(self) -> list[nn.Module]:
        return [*self.down, *self.middle, *self.up]

    def adapt_classes(
        self, state: Mapping[str, Tensor], old: Sequence[str], new: Sequence[str]
    ) -> dict[str, Tensor]:
        """Keep embeddings by class name. New classes start as "no class", so nothing learnt is lost."""
        return adapt_optional_table(state, "class_embedding.weight", "time_out.bias", old, new)

    def to_diffusers(self, size: tuple[int, int]) -> tuple[nn.Module, float]:
        return stock_unet(self.arguments, self.state_dict(), size), self.time_scale

    def forward(
        self, noisy: Tensor, time: Tensor, labels: Tensor | None = None, condition: Tensor | None = None
    ) -> Tensor:
        """`time` is one for each image or one for all."""
        check_sides("UNet", noisy, self.size_multiple)
        embedding = self._embed(time, labels)
        given = with_condition(noisy, condition, self.condition_channels)
        features = self.stem(given).contiguous(memory_format=torch.channels_last)
        skips = [features]
        for index, stage in enumerate(self.down):
            if index and index % self.depth == 0:
                features = self.downsample[index // self.depth - 1](features)
                skips.append(features)
            features = stage(features, embedding)
            skips.append(features)
        for stage in self.middle:
            features = stage(features, embedding)
        for index, stage in enumerate(self.up):
            if index and index % (self.depth + 1) == 0:
                features = self.upsample[index // (self.depth + 1) - 1](features)
            features = stage(features, embedding, skips.pop())
        result: Tensor = self.out_conv(functional.silu(self.out_norm(features)))
        return result.contiguous()

    def _embed(self, time: Tensor, labels: Tensor | None) -> Tensor:
        time = time.reshape(-1, 1)
        if time.stride(0) == 0:  # samplers expand one time to the whole batch, so one embedding serves all
            time = time[:1]
        angles = time.float() * self.frequencies
        waves = [angles.sin(), angles.cos()] if self.sin_first else [angles.cos(), angles.sin()]
        embedding = self.time_out(functional.silu(self.time_in(torch.cat(waves, 1))))
        if self.class_embedding is not None:
            if labels is None:
                labels = torch.full((1,), self.num_classes, device=embedding.device)
            embedding = embedding + self.class_embedding(labels)
        elif labels is not None:
            raise UserError("This UNet was trained without classes, so it takes no labels.")
        # Every block would begin by applying SiLU to the embedding, so that is done once, here.
        return functional.silu(embedding)


def _check_shape(widths: Sequence[int], attention_levels: Sequence[int], style: BlockStyle) -> None:
    if any(width < 2 or width % style.groups for width in widths):
        raise UserError(f"model.widths={list(widths)} must be multiples of model.groups={style.groups}.")
    for level in attention_levels:
        check_choice("model.attention_levels", level, range(len(widths)))
    key, divisor = ("head_width", style.head_width) if style.head_width else ("heads", style.heads)
    for level in (*attention_levels, -1):
        if widths[level] % divisor:
            raise UserError(f"model.{key}={divisor} must divide the width {widths[level]} of model.widths.")
    if max(widths) == style.groups and not style.scale_shift:
        raise UserError(
            f"model.groups={style.groups} leaves one channel per group, where normalisation cancels the "
            "time input. Use fewer groups, or model.scale_shift=true."
        )
