"""e4e's way of training: deltas that join one at a time, and a discriminator that keeps the codes near W.

It departs from the authors' code. There are no pools of earlier codes, so that a run resumes exactly on any number of
devices. Both networks step together from the same weights, with one optimizer. A head that waits for its stage gets a
gradient of zero, so the optimizer's own warm-up is over when it joins.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from taskzoo.core.adversarial import Adversary
from taskzoo.core.protocols import require
from taskzoo.models.style_encoder.e4e import LatentDiscriminator
from taskzoo.tasks.inversion.protocol import HasDeltas, StatesStyleLength

R1_EVERY = 16


@dataclass(frozen=True)
class Progression:
    """The schedule of the deltas and the discriminator's settings, under the names of the task's arguments."""

    progressive_start: int
    progressive_every: int
    discriminator_lr: float
    r1_weight: float

    def advance(self, model: HasDeltas, step: int, n_styles: int) -> None:
        """Switch on the deltas that are due. None is ever switched off, so fine-tuning keeps those of its file."""
        if step >= self.progressive_start:
            due = 1 + (step - self.progressive_start) // self.progressive_every
            model.active_deltas.clamp_(min=min(due, n_styles - 1))

    def adversary(self, model: nn.Module, weight: float) -> Adversary:
        style_dim = require(model, StatesStyleLength, f"task.losses.gan={weight}").style_dim
        return Adversary(
            LatentDiscriminator(style_dim),
            weight=weight,
            lr=self.discriminator_lr,
            r1_weight=self.r1_weight,
            r1_every=R1_EVERY,
        )


def active_styles(codes: Tensor, count: Tensor | int, seeds: Tensor) -> Tensor:
    """Fill the shape of `codes` with their first `count` styles, in turn from a random one on.

    The discriminator then sees each active style equally often. Slicing by `count` would cause a host sync.
    """
    chosen = (seeds[:, None] % count + torch.arange(codes.shape[1], device=codes.device)) % count
    return codes.gather(1, chosen[:, :, None].expand_as(codes))
