"""Pivotal tuning (Roich et al., 2021): with an image's codes held still, a copy of the generator learns to draw it.

Unlike the authors' code, it starts from an encoder's codes and weighs the losses as the run does.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from taskzoo.core.trainable import total_loss
from taskzoo.errors import UserError, check_within
from taskzoo.models.stylegan2 import StyleGAN2

MOST_STEPS = 100_000
#: The locality term looks this far from the pivot, towards a random code of this truncation.
NEIGHBOUR_DISTANCE = 30
NEIGHBOUR_TRUNCATION = 0.5


class ImageLoss(NamedTuple):
    """How a generator's images are compared with others."""

    frame: Callable[[Tensor], Tensor]  # pools and crops them to the target's shape
    terms: Callable[[Tensor, Tensor], dict[str, Tensor]]  # weighted
    lpips_weight: float


@dataclass(frozen=True)
class Tuning:
    """The task's `tune_*` arguments."""

    steps: int
    lr: float
    until_lpips: float
    locality: float

    def __post_init__(self) -> None:
        # `Inversion.tune` takes its own number of steps, so these two are checked here.
        check_within("task.tune_steps", self.steps, 0, MOST_STEPS)
        check_within("task.tune_lr", self.lr, 1e-8 if self.steps else 0, 1)

    def run(self, original: StyleGAN2, pivot: Tensor, target: Tensor, loss: ImageLoss) -> StyleGAN2:
        """Return a copy of `original` that draws `target` from `pivot`. Both are batches of one."""
        tuned = copy.deepcopy(original).requires_grad_()
        optimizer = torch.optim.Adam(tuned.parameters(), self.lr)
        # Steps this small would round away in 16 bits.
        with torch.autocast(pivot.device.type, enabled=False):
            for step in range(self.steps):
                terms = loss.terms(loss.frame(tuned(pivot)), target)
                if "lpips" in terms and terms["lpips"] <= loss.lpips_weight * self.until_lpips:
                    break
                total_loss(terms).backward()
                if self.locality:
                    (self.locality * _drift(tuned, original, pivot, step, loss)).backward()
                optimizer.step()
                optimizer.zero_grad()
        if not torch.stack([each.isfinite().all() for each in tuned.parameters()]).all():
            raise UserError(f"Tuning the generator diverged. Lower task.tune_lr={self.lr}.")
        return tuned.requires_grad_(False)


def _drift(tuned: StyleGAN2, original: StyleGAN2, pivot: Tensor, step: int, loss: ImageLoss) -> Tensor:
    """Return how far the two generators' images have come apart at a random code near the pivot, without noise."""
    towards = original.draw_codes(torch.full((1,), step, device=pivot.device), NEIGHBOUR_TRUNCATION) - pivot
    neighbour = pivot + NEIGHBOUR_DISTANCE * towards / torch.linalg.vector_norm(towards)
    silence = [torch.zeros_like(noise) for noise in original.noises.buffers()]
    return total_loss(loss.terms(*(loss.frame(each(neighbour, silence)) for each in (tuned, original))))
