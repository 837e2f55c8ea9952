"""The SwinIR network. Attribute names are the published checkpoints' keys."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.core.arguments import RemembersArguments
from taskzoo.core.bounds import MAX_STAGES, BelowOne, DepthOrZero, Width, bounded
from taskzoo.errors import UserError
from taskzoo.models.cuda.launching import HAS_TRITON, may_launch
from taskzoo.models.reflection import reflected_to
from taskzoo.models.swinir import pretrained
from taskzoo.models.swinir.attention import WindowAttention
from taskzoo.models.swinir.blocks import SwinBlock
from taskzoo.models.swinir.fused import FusedGroups
from taskzoo.models.swinir.windows import Windows, plan_windows

RGB_MEAN = (0.4488, 0.4371, 0.4040)
TAIL_SCALES = {
    "pixelshuffledirect": range(1, 17),
    "pixelshuffle": (2, 3, 4, 8),
    "nearest+conv": (2, 4),
    "residual": (1,),
}


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def _group_conv(kind: str, width: int) -> nn.Module:
    if kind == "1conv":
        return _conv(width, width)
    narrow = width // 4
    return nn.Sequential(
        _conv(width, narrow),
        nn.LeakyReLU(0.2),
        nn.Conv2d(narrow, narrow, 1),
        nn.LeakyReLU(0.2),
        _conv(narrow, width),
    )


def _unrounded(layer: nn.Module, features: Tensor) -> Tensor:
    """Run a layer that reads or writes pixels outside autocast, whose rounding of them costs PSNR."""
    with torch.autocast(features.device.type, enabled=False):
        output: Tensor = layer(features.to(next(layer.parameters()).dtype))
    return output


class _Blocks(nn.Module):
    """Gives the blocks the keys that they have in published checkpoints."""

    def __init__(self, blocks: list[SwinBlock]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)


class _Norm(nn.Module):
    """Gives the first norm the key that it has in published checkpoints."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)


class ResidualGroup(nn.Module):
    def __init__(self, blocks: list[SwinBlock], conv: nn.Module) -> None:
        super().__init__()
        self.residual_group = _Blocks(blocks)
        self.conv = conv

    def forward(self, tokens: Tensor, windows: Sequence[Windows], keeps: Sequence[Tensor | None]) -> Tensor:
        """The blocks take turns between the plain and the shifted `windows`."""
        branch = tokens
        for index, block in enumerate(self.residual_group.blocks):
            branch = block(branch, windows[index % 2], keeps[index])
        # N x H x W x C is channels-last N x C x H x W, so neither permutation copies.
        output: Tensor = tokens + self.conv(branch.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return output


class SwinIR(nn.Module, RemembersArguments):
    """Enlarges N x C x H x W images in 0..1, of any size, by `scale`.

    The defaults are the authors' lightweight network.

    Args:
        scale: The factor by which each side grows.
        channels: The channels of the input and the output.
        width: The channels of the features.
        depths: The number of blocks in each residual group.
        heads: The attention heads of each block. It must divide `width`.
        window: The side of the squares within which pixels attend to each other.
        mlp_ratio: The hidden width of each block's MLP, as a multiple of `width`.
        tail: How features become pixels: `pixelshuffledirect` (the lightweight network), `pixelshuffle`
            (the classical one), `nearest+conv` (the real-world ones) or `residual` (those for denoising and JPEG,
            which add to their input).
        tail_width: The channels inside the `pixelshuffle` and `nearest+conv` tails.
        group_conv: What ends each group: `1conv`, one convolution, or `3conv`, a bottleneck of three.
        drop_path: The chance that training skips a branch of the last block. It is 0 in the first block,
            and rises linearly.
        img_range: The factor by which centred pixels are scaled inside the network.
        bicubic_skip: Whether a bicubic enlargement of the input is added to the output. It speeds up a short
            run, but such a model cannot be exported as `.pth`.
        gpu_attention: `triton` keeps our GPU kernels on, with no trial. `torch` leaves that to the key `kernels`.
    """

    mean: Tensor
    survival: Tensor
    compiles_well_on_cpu = True

    @bounded("model")
    def __init__(
        self,
        scale: int = 2,
        channels: Width = 3,
        width: Width = 60,
        depths: Annotated[Sequence[DepthOrZero], Field(min_length=1, max_length=MAX_STAGES)] = (6, 6, 6, 6),
        heads: Width = 6,
        window: Annotated[int, Field(ge=2, le=64)] = 8,
        mlp_ratio: Annotated[float, Field(gt=0, le=64)] = 2.0,
        tail: Literal[
            "pixelshuffledirect", "pixelshuffle", "nearest+conv", "residual"
        ] = "pixelshuffledirect",
        tail_width: Width = 64,
        group_conv: Literal["1conv", "3conv"] = "1conv",
        drop_path: BelowOne = 0.1,
        img_range: Annotated[float, Field(ge=0.001, le=65_535)] = 1.0,
        bicubic_skip: bool = False,
        gpu_attention: Literal["torch", "triton"] = "torch",
    ) -> None:
        super().__init__()
        if scale not in TAIL_SCALES[tail]:
            raise UserError(
                f"task.scale={scale}: model.tail={tail} enlarges by {list(TAIL_SCALES[tail])} only."
            )
        if width % heads:
            raise UserError(f"model.width={width} must be a multiple of model.heads={heads}.")
        if round(width * mlp_ratio) < 1 or (group_conv == "3conv" and width < 4):
            raise UserError(
                f"model.width={width} leaves a layer without channels, with model.mlp_ratio={mlp_ratio} and "
                f"model.group_conv={group_conv}. Raise it."
            )
        self.scale = scale
        self.window = window
        self.depths = list(depths)
        self.tail = tail
        self.drop_path = drop_path
        self.img_range = img_range
        self.bicubic_skip = bicubic_skip
        self.gpu_attention = gpu_attention
        mean = torch.tensor(RGB_MEAN) if channels == 3 else torch.zeros(channels)
        self.register_buffer("mean", mean.view(1, -1, 1, 1), persistent=False)
        survival = 1 - torch.linspace(0, drop_path, sum(depths))
        self.register_buffer("survival", survival.view(-1, 1, 1, 1, 1, 1), persistent=False)

        self.conv_first = _conv(channels, width)
        self.patch_embed = _Norm(width)
        self.layers = nn.ModuleList(
            ResidualGroup(
                [SwinBlock(width, heads, window, mlp_ratio) for _ in range(depth)],
                _group_conv(group_conv, width),
            )
            for depth in depths
        )
        self.norm = nn.LayerNorm(width)
        self.conv_after_body = _group_conv(group_conv, width)
        last = self._build_tail(width, tail_width, channels)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)
        if bicubic_skip:
            # With a small last layer, training starts from the bicubic enlargement.
            for parameter in last.parameters():
                parameter.data.mul_(0.01)
        self._fused = FusedGroups(self.layers)
        self._is_fused = False
        if gpu_attention == "triton" and not self._switch_kernels(True):
            raise UserError(
                "model.gpu_attention=triton takes windows of up to 8 x 8 pixels, and up to 64 channels a head. "
                "Use model.gpu_attention=torch."
            )

    def _build_tail(self, width: int, tail_width: int, channels: int) -> nn.Module:
        """Add the tail's layers, and return the last."""
        if self.tail == "pixelshuffledirect":
            self.upsample = nn.Sequential(_conv(width, channels * self.scale**2), nn.PixelShuffle(self.scale))
            return self.upsample
        if self.tail == "residual":
            self.conv_last = _conv(width, channels)
            return self.conv_last
        self.conv_before_upsample = nn.Sequential(_conv(width, tail_width), nn.LeakyReLU(0.01))
        if self.tail == "pixelshuffle":
            self.upsample = nn.Sequential()
            for factor in [3] if self.scale == 3 else [2] * int(math.log2(self.scale)):
                self.upsample.append(_conv(tail_width, tail_width * factor**2))
                self.upsample.append(nn.PixelShuffle(factor))
        else:
            self.conv_up1 = _conv(tail_width, tail_width)
            if self.scale == 4:
                self.conv_up2 = _conv(tail_width, tail_width)
            self.conv_hr = _conv(tail_width, tail_width)
        self.conv_last = _conv(tail_width, channels)
        return self.conv_last

    def idle_arguments(self) -> dict[str, str]:
        if hasattr(self, "conv_before_upsample"):
            return {}
        return {
            "tail_width": f"model.tail={self.tail} has no such layer. Choose another tail, or leave it out."
        }

    def blocks(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, SwinBlock)]

    def use_kernels(self, on: bool) -> bool:
        """Switch our GPU kernels, and return whether there are any to switch. `may_launch` says when they run."""
        return self.gpu_attention == "torch" and HAS_TRITON and self._switch_kernels(on)

    def _switch_kernels(self, on: bool) -> bool:
        """A light network fuses whole blocks, and any other only its attention."""
        if self._fused.fit:
            self._is_fused = on
            return self._fused.stand_for(self.layers)
        layers = [each for each in self.modules() if isinstance(each, WindowAttention) and each.fits_triton]
        for layer in layers:
            layer.uses_triton = on
        return bool(layers)

    def published_layout(self) -> dict[str, Any]:
        """Return the weights as SwinIR's authors save them."""
        return pretrained.export(
            self.state_dict(), self.bicubic_skip and self.tail != "residual", self.img_range
        )

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[-2:]
        sides = [(side + self.window - 1) // self.window * self.window for side in (height, width)]
        centred = (reflected_to(image, *sides) - self.mean) * self.img_range
        shallow = _unrounded(self.conv_first, centred.contiguous(memory_format=torch.channels_last))
        # The residual stream stays in float32 under autocast, on the CPU as on a GPU.
        tokens = self._through_groups(self.patch_embed.norm(shallow.permute(0, 2, 3, 1)))
        features = shallow + self.conv_after_body(self.norm(tokens).permute(0, 3, 1, 2))
        output = self._enlarge(features)[..., : height * self.scale, : width * self.scale] / self.img_range
        if self.tail == "residual":
            return output + image
        if self.bicubic_skip:
            return output + functional.interpolate(image, scale_factor=self.scale, mode="bicubic")
        return output + self.mean

    def _through_groups(self, tokens: Tensor) -> Tensor:
        keeps = self._draw_depth(tokens.shape[0])
        may_fuse = self._is_fused and tokens.dtype == torch.float32 and may_launch(self, tokens)
        if may_fuse and self._fused.stand_for(self.layers):
            return self._fused(tokens, keeps)
        windows = [plan_windows(tokens, self.window, shifted) for shifted in (False, True)]
        for group, depth in zip(self.layers, self.depths, strict=True):
            tokens = group(tokens, windows, keeps[:depth])
            keeps = keeps[depth:]
        return tokens

    def _draw_depth(self, batch: int) -> Sequence[Tensor | None]:
        """Return each block's factors for stochastic depth, or None where nothing is dropped.

        They are drawn here so that the blocks share one compiled graph with no random numbers in it.
        """
        if not (self.training and self.drop_path):
            return [None] * sum(self.depths)
        survived = torch.bernoulli(self.survival.expand(-1, 2, batch, 1, 1, 1))
        return (survived / self.survival).unbind(0)

    def _enlarge(self, features: Tensor) -> Tensor:
        if self.tail == "pixelshuffledirect":
            return _unrounded(self.upsample, features)
        if self.tail == "residual":
            return _unrounded(self.conv_last, features)
        features = self.conv_before_upsample(features)
        if self.tail == "pixelshuffle":
            features = self.upsample(features)
        else:
            for conv in [self.conv_up1, self.conv_up2] if self.scale == 4 else [self.conv_up1]:
                features = functional.leaky_relu(conv(functional.interpolate(features, scale_factor=2)), 0.2)
            features = functional.leaky_relu(self.conv_hr(features), 0.2)
        return _unrounded(self.conv_last, features)
