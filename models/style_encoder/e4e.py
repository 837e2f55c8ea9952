"""The encoder and the discriminator of Tov et al., "Designing an Encoder for StyleGAN Image Manipulation" (2021)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from taskzoo.core.bounds import Depth, Width
from taskzoo.models.arcface import DEPTHS, WIDTHS
from taskzoo.models.style_encoder.network import InputSize, StyleEncoder, Trunk

DISCRIMINATOR_WIDTH = 512


def add_deltas(heads: Tensor, active: Tensor) -> Tensor:
    """Give every style the output of head 0, and styles 1 to `active` that of their own head as well."""
    index = torch.arange(heads.shape[1], device=heads.device)
    # A mask keeps every head in the graph, as DDP needs, and leaves `active` on the device.
    return heads[:, :1] + heads * ((index > 0) & (index <= active))[:, None]


class E4E(StyleEncoder):
    """pSp's layers, whose heads give one shared style and a small delta for each later layer.

    The arguments are those of `StyleEncoder`. Training raises the buffer `active_deltas` stage by stage.
    """

    active_deltas: Tensor

    # Every argument is spelt out, because `check_described` vets a file's arguments by this signature.
    def __init__(
        self,
        trunk: Trunk = "ir_se",
        widths: Sequence[Width] = WIDTHS,
        depths: Sequence[Depth] = DEPTHS,
        input_size: InputSize = 256,
        n_styles: Depth = 18,
        style_dim: Width = 512,
    ) -> None:
        super().__init__(trunk, widths, depths, input_size, n_styles, style_dim)
        self.register_buffer("active_deltas", torch.tensor(n_styles - 1))

    def forward(self, image: Tensor) -> Tensor:
        return add_deltas(self.offsets(image), self.active_deltas) + self.latent_avg


class LatentDiscriminator(nn.Module):
    """Gives one logit for each of N x `style_dim` styles: high where it looks like a w of the generator's own."""

    def __init__(self, style_dim: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential()
        for inputs in (style_dim, DISCRIMINATOR_WIDTH, DISCRIMINATOR_WIDTH):
            self.mlp.extend([nn.Linear(inputs, DISCRIMINATOR_WIDTH), nn.LeakyReLU(0.2)])
        self.mlp.append(nn.Linear(DISCRIMINATOR_WIDTH, 1))

    def forward(self, styles: Tensor) -> Tensor:
        logits: Tensor = self.mlp(styles)
        return logits
