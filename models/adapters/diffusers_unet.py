"""diffusers' UNet2DModel, for the blocks and options that our own UNet lacks."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from taskzoo.core.arguments import RemembersArguments
from taskzoo.core.bounds import BelowOne, Depth, Width, bounded
from taskzoo.errors import UserError, check_choice, import_extra
from taskzoo.models.denoisers import (
    ClassCount,
    ConditionChannels,
    TimeScale,
    adapt_optional_table,
    check_sides,
    with_condition,
)
from taskzoo.models.unet.diffusers_layout import block_config

#: The task decides these. Fourier features, for one, give NaN at EDM's negative times.
NOT_OPTIONS = ("in_channels", "out_channels", "num_class_embeds", "class_embed_type", "time_embedding_type")


class DiffusersUNet(nn.Module, RemembersArguments):
    """A UNet2DModel with one more class than the data, which stands for "no class".

    Args:
        channels, num_classes, condition_channels, widths, depth, attention_levels: as for `unet`.
        groups, dropout, scale_shift, time_scale: as for `unet`.
        head_width: the channels of each head of attention. None is one head.
        options: further arguments of UNet2DModel, such as `{act_fn: gelu}`. They replace those above.
    """

    @bounded("model")
    def __init__(
        self,
        channels: Width = 3,
        num_classes: ClassCount = 0,
        widths: Annotated[Sequence[Width], Field(min_length=1, max_length=12)] = (128, 256, 256, 256),
        depth: Depth = 2,
        attention_levels: Sequence[int] = (1,),
        head_width: Width | None = None,
        groups: Width = 32,
        dropout: BelowOne = 0.1,
        scale_shift: bool = False,
        time_scale: TimeScale = 1.0,
        options: Mapping[str, Any] | None = None,
        condition_channels: ConditionChannels = 0,
    ) -> None:
        super().__init__()
        for level in attention_levels:
            check_choice("model.attention_levels", level, range(len(widths)))
        if any(width % groups for width in widths):
            raise UserError(f"model.widths={list(widths)} must be multiples of model.groups={groups}.")
        if head_width and any(widths[level] < head_width for level in (*attention_levels, -1)):
            raise UserError(
                f"model.head_width={head_width} is wider than a level of model.widths with attention."
            )
        stock = import_extra("diffusers", "diffusers", "model=diffusers_unet").UNet2DModel
        known = [name for name in inspect.signature(stock).parameters if name not in NOT_OPTIONS]
        for name in options or ():
            check_choice("model.options", name, known)
        config = block_config(widths, depth, attention_levels, head_width, groups, dropout, scale_shift)
        try:
            self.unet = stock(
                **config | dict(options or {}),
                in_channels=channels + condition_channels,
                out_channels=channels,
                num_class_embeds=num_classes + 1 if num_classes else None,
            )
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(f"model.options: diffusers cannot build this UNet2DModel ({error}).") from error
        self.channels = channels
        self.condition_channels = condition_channels
        self.num_classes = num_classes
        self.time_scale = time_scale
        self.size_multiple: int = 2 ** (len(self.unet.down_blocks) - 1)

    def blocks(self) -> list[nn.Module]:
        return [
            block for block in (*self.unet.down_blocks, self.unet.mid_block, *self.unet.up_blocks) if block
        ]

    def adapt_classes(
        self, state: Mapping[str, Tensor], old: Sequence[str], new: Sequence[str]
    ) -> dict[str, Tensor]:
        return adapt_optional_table(
            state, "unet.class_embedding.weight", "unet.time_embedding.linear_2.bias", old, new
        )

    def to_diffusers(self, size: tuple[int, int]) -> tuple[nn.Module, float]:
        stock = copy.deepcopy(self.unet)
        stock.register_to_config(sample_size=size[0] if size[0] == size[1] else list(size))
        return stock, self.time_scale

    def forward(
        self, noisy: Tensor, time: Tensor, labels: Tensor | None = None, condition: Tensor | None = None
    ) -> Tensor:
        check_sides("UNet", noisy, self.size_multiple)
        if labels is None and self.num_classes:
            labels = torch.full((1,), self.num_classes, device=noisy.device)
        given = with_condition(noisy, condition, self.condition_channels)
        output: Tensor = self.unet(given, self.time_scale * time.float().flatten(), labels).sample
        return output
