"""The results of encoding, refining, tuning and editing."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from taskzoo.models.stylegan2 import StyleGAN2


class Reconstruction(NamedTuple):
    image: Tensor  # N x 3 x H x W, about -1..1 and not clamped
    codes: Tensor  # N x n_styles x style_dim; the baseline has none
    target: Tensor  # the image as the encoder saw it; for saved codes, what they draw


class Edited(NamedTuple):
    """A batch after one edit by one amount."""

    amount: float
    image: Tensor
    codes: Tensor


class Extended(NamedTuple):
    """A `Reconstruction` with the results of passes, tuning and edits. That one keeps three fields for unpacking."""

    image: Tensor
    codes: Tensor
    target: Tensor
    drafts: Sequence[Tensor] = ()  # the images after each pass but the last
    tuned: Sequence[StyleGAN2 | None] = ()  # each sample's own generator, if any has one
    edits: Mapping[str, Sequence[Edited]] | None = None


Result = Reconstruction | Extended


def extended(result: Result) -> Extended:
    return result if isinstance(result, Extended) else Extended(*result)
