"""The encoder of Alaluf et al., "ReStyle: A Residual-Based StyleGAN Encoder via Iterative Refinement" (2021)."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from taskzoo.core.bounds import MAX_STAGES, Depth, Width, bounded
from taskzoo.models.arcface import DEPTHS, WIDTHS
from taskzoo.models.style_encoder.e4e import add_deltas
from taskzoo.models.style_encoder.network import InputSize, StyleEncoder, Trunk

PASSES = 5


class ReStyle(StyleEncoder):
    """Corrects codes, given the image and what they draw so far. It has no pyramid: all heads read the last stage.

    The first six arguments are those of `StyleEncoder`.

    Args:
        passes: How often each image goes through the encoder and the generator. Each pass corrects the last.
        deltas: Give one shared style and small deltas, and train in stages, as e4e does.
    """

    channels = 6
    level_starts = ()
    active_deltas: Tensor

    @bounded("model")
    def __init__(
        self,
        trunk: Trunk = "ir_se",
        widths: Sequence[Width] = WIDTHS,
        depths: Sequence[Depth] = DEPTHS,
        input_size: InputSize = 256,
        n_styles: Depth = 18,
        style_dim: Width = 512,
        passes: Annotated[int, Field(ge=1, le=MAX_STAGES)] = PASSES,
        deltas: bool = False,
    ) -> None:
        super().__init__(trunk, widths, depths, input_size, n_styles, style_dim)
        self.passes = passes
        self.deltas = deltas
        if deltas:
            self.register_buffer("active_deltas", torch.tensor(n_styles - 1))

    def forward(self, image: Tensor, codes: Tensor | None = None) -> Tensor:
        """Take one pass from `codes`, or from the average. `image` is N x 6 x H x W: the target, then their image."""
        step = self.offsets(image)
        if self.deltas:
            step = add_deltas(step, self.active_deltas)
        return step + (self.latent_avg if codes is None else codes)
