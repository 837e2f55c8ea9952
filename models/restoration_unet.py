"""A small residual U-Net for denoising and deblurring, after CARE's (Weigert et al. 2018)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, cast

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.core.bounds import bounded


def _block(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1), nn.ReLU()
    )


class RestorationUNet(nn.Module):
    """Adds a correction to its input. It has no norm layers, so a pixel's result follows from its surroundings alone.

    Args:
        scale: Above 1, the correction is added to a bilinear enlargement.
        channels: The channels of an image.
        neighbours: How many planes from before and from after the image's own follow its channels.
        widths: The channels of each level. The resolution halves between them.
        variance: Also give each pixel's log variance, as further channels. Noise2Void needs it.
    """

    @bounded("model")
    def __init__(
        self,
        scale: Annotated[int, Field(ge=1, le=16)] = 1,
        channels: Annotated[int, Field(ge=1, le=1024)] = 1,
        neighbours: Annotated[int, Field(ge=0, le=16)] = 0,
        widths: Annotated[
            Sequence[Annotated[int, Field(ge=1, le=1024)]], Field(min_length=1, max_length=6)
        ] = (32, 64, 128),
        variance: bool = False,
    ) -> None:
        super().__init__()
        self.scale = scale
        self.channels = channels
        self.neighbours = neighbours
        self.down = nn.ModuleList(
            _block(*sides) for sides in pairwise([channels * (1 + 2 * neighbours), *widths])
        )
        self.up = nn.ModuleList(_block(inner + outer, outer) for inner, outer in pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], channels * (1 + variance) * scale**2, 1)
        for layer in (*self.down.modules(), *self.up.modules()):
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        nn.init.normal_(self.head.weight, std=0.01)  # so that it starts near its input
        nn.init.zeros_(cast(Tensor, self.head.bias))

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        multiple = 2 ** len(self.up)
        features = functional.pad(image - 0.5, (0, -width % multiple, 0, -height % multiple))
        features = features.contiguous(memory_format=torch.channels_last)
        skips: list[Tensor] = []
        for block in self.down:
            features = block(functional.avg_pool2d(features, 2) if skips else features)
            skips.append(features)
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            features = block(torch.cat([functional.interpolate(features, scale_factor=2.0), skip], 1))
        output = functional.pixel_shuffle(self.head(features)[..., :height, :width], self.scale)
        own = image[:, : self.channels]
        if self.scale > 1:
            own = functional.interpolate(own, scale_factor=float(self.scale), mode="bilinear")
        return torch.cat([own + output[:, : self.channels], output[:, self.channels :]], 1)
