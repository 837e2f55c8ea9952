"""The generator of Karras et al., "Analyzing and Improving the Image Quality of StyleGAN" (2020)."""

from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.core.bounds import DepthOrZero, Width, bounded
from taskzoo.errors import UserError
from taskzoo.models.stylegan2.layers import GAIN, SLOPE, Holder, StyleLayer, StyleLinear, ToRGB
from taskzoo.models.stylegan2.noise import seeded_normal

MAPPING_RATE = 0.01
AVERAGED_CODES = 10_000
#: Enough for images of 4096 px.
Widths = Annotated[Sequence[Width], Field(min_length=1, max_length=11)]
Side = Literal[4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096]


def widths_for(
    side: int, given: Sequence[int] | None, key: str, base: int | None = None, most: int = 512
) -> list[int]:
    """Return the channels at sides 4 to `side`: those `given` under `key`, or else those of NVIDIA's rule."""
    sides = [2**power for power in range(2, side.bit_length())]
    if given is None:
        base = base or (32768 if side >= 512 else 16384)
        return [max(1, min(most, base // each)) for each in sides]
    if len(given) != len(sides):
        own = 2 ** (len(given) + 1)
        raise UserError(
            f"{key}={list(given)} is for images of {own} px, not {side}. Set task.image_size={own}, or {key}=null."
        )
    return list(given)


class StyleGAN2(nn.Module):
    """Turns W+ codes into images in about -1..1.

    Args:
        widths: The channels at sides 4, 8, 16 and so on. The last of those sides is the image's.
            None takes them from `channel_base` and `channel_max`.
        style_dim: The length of the random vector z, and of each style.
        mapping_depth: The layers of the network that maps z to w.
        conv_clamp: Keeps each layer's output within plus and minus this, as NVIDIA's generators do. None does not.
        image_size: The image's side. A run takes it from `task.image_size`.
        channel_base: Without `widths`, each side has this many channels over the side. None is 16384, or 32768 for
            images from 512 px on.
        channel_max: Without `widths`, no side has more channels than this.
    """

    latent_avg: Tensor

    @bounded("model")
    def __init__(
        self,
        widths: Widths | None = (512, 512, 512, 512, 512, 256, 128, 64, 32),
        style_dim: Width = 512,
        mapping_depth: DepthOrZero = 8,
        conv_clamp: Annotated[float, Field(gt=0, lt=2**63)] | None = None,
        image_size: Side | None = None,
        channel_base: Annotated[int, Field(ge=1, le=2**24)] | None = None,
        channel_max: Width = 512,
    ) -> None:
        super().__init__()
        self.has_own_widths = widths is not None
        self.size: int = image_size or (2 ** (len(widths) + 1) if widths else 1024)
        self.widths = widths = widths_for(self.size, widths, "model.widths", channel_base, channel_max)
        self.n_styles = 2 * len(widths)
        self.style_dim = style_dim
        self.conv_clamp = conv_clamp
        self.style = nn.ModuleDict(
            {str(i + 1): StyleLinear(style_dim, style_dim, rate=MAPPING_RATE) for i in range(mapping_depth)}
        )
        self.input = Holder(input=torch.randn(1, widths[0], 4, 4))
        self.conv1 = StyleLayer(widths[0], widths[0], style_dim, doubles=False, limit=conv_clamp)
        self.to_rgb1 = ToRGB(widths[0], style_dim, conv_clamp)
        self.convs = nn.ModuleList()
        self.to_rgbs = nn.ModuleList()
        for inputs, outputs in zip(widths, widths[1:], strict=False):
            self.convs.append(StyleLayer(inputs, outputs, style_dim, doubles=True, limit=conv_clamp))
            self.convs.append(StyleLayer(outputs, outputs, style_dim, doubles=False, limit=conv_clamp))
            self.to_rgbs.append(ToRGB(outputs, style_dim, conv_clamp))
        self.noises = nn.Module()
        for layer, noise in enumerate(self.draw_noise(torch.zeros(1, dtype=torch.int64))):
            self.noises.register_buffer(f"noise_{layer}", noise.clone())
        self.register_buffer("latent_avg", torch.zeros(style_dim))

    def idle_arguments(self) -> dict[str, str]:
        names = ("channel_base", "channel_max") if self.has_own_widths else ()
        return dict.fromkeys(names, "model.widths names every width. Leave one of the two out.")

    def blocks(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, StyleLayer | ToRGB)]

    def map(self, z: Tensor, truncation: float = 1.0) -> Tensor:
        """Map N x `style_dim` normal draws to w, of the same shape. `truncation` below 1 pulls w to its mean."""
        w = z * torch.rsqrt(z.square().mean(1, keepdim=True) + 1e-8)
        for layer in self.style.values():
            w = GAIN * functional.leaky_relu(layer(w), SLOPE)
        return w if truncation == 1 else torch.lerp(self.latent_avg, w, truncation)

    def draw_codes(self, seeds: Tensor, truncation: float = 1.0) -> Tensor:
        """Return one random W+ code for each of the int64 `seeds`."""
        # `draw_noise` reads each seed's stream from 0 on, so z takes the values before 0.
        z = seeded_normal(seeds, self.style_dim, start=-self.style_dim)
        return self.map(z, truncation)[:, None].expand(-1, self.n_styles, -1)

    def draw_noise(self, seeds: Tensor) -> list[Tensor]:
        """Return every layer's noise, with one map for each of the int64 `seeds`."""
        sides = [2 ** ((layer + 5) // 2) for layer in range(self.n_styles - 1)]
        areas = [side * side for side in sides]
        maps = seeded_normal(seeds, sum(areas)).split(areas, 1)
        return [each.view(-1, 1, side, side) for each, side in zip(maps, sides, strict=True)]

    @torch.no_grad()
    def sample_space(self) -> Tensor:
        """Return the w of many seeded draws, which are the same on every device."""
        z = torch.randn(AVERAGED_CODES, self.style_dim, generator=torch.Generator().manual_seed(0))
        return self.map(z.to(self.latent_avg))

    def estimate_average(self) -> Tensor:
        """Return the mean w of many seeded draws."""
        return self.sample_space().mean(0)

    def forward(self, codes: Tensor, noise: Sequence[Tensor] | None = None) -> Tensor:
        """Draw N x `n_styles` x `style_dim` codes, or one w each. Without `noise`, the stored noise is used."""
        if codes.ndim == 2:
            codes = codes[:, None].expand(-1, self.n_styles, -1)
        if codes.shape[1:] != (self.n_styles, self.style_dim):
            raise UserError(
                f"This {self.size} px generator takes codes of shape N x {self.n_styles} x {self.style_dim}, "
                f"not {' x '.join(map(str, codes.shape))}."
            )
        maps = list(self.noises.buffers()) if noise is None else noise
        styles = codes.unbind(1)
        constant = self.input.get_parameter("input").expand(codes.shape[0], -1, -1, -1)
        features = self.conv1(constant.contiguous(memory_format=torch.channels_last), styles[0], maps[0])
        image: Tensor = self.to_rgb1(features, styles[1])
        for level, to_rgb in enumerate(self.to_rgbs):
            for layer in (2 * level + 1, 2 * level + 2):
                features = self.convs[layer - 1](features, styles[layer], maps[layer])
            image = to_rgb(features, styles[2 * level + 3], image)
        return image
