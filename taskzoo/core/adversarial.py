"""Adversarial training in one backward pass, with one optimizer.

The model's term sees the discriminator with its weights held fixed, and the discriminator's sees detached outputs.
So neither network gets a gradient from the other's loss, and accumulation, the EMA and resuming need no special case.
"""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from taskzoo.core.checkpoint import Checkpoint
from taskzoo.core.protocols import offers
from taskzoo.core.weights import load_exactly
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import read_weights

log = logging.getLogger(__name__)

#: The name of the discriminator's group in the optimizer.
GROUP = "discriminator"
#: Where other training scripts keep a discriminator's state dict.
WRAPPERS = ("discriminator_state_dict", "params", "state_dict")

#: A differentiable change of what the discriminator sees.
Augment = Callable[[Tensor], Tensor]


def unchanged(samples: Tensor) -> Tensor:
    return samples


class Stepwise(Protocol):
    """A discriminator with a state that moves once per optimizer step, such as that of spectral normalisation.

    A state that moved at each call would depend on how a step is divided into batches and devices.
    """

    def begin_step(self) -> None:
        """Update that state."""


class Adversary(nn.Module):
    """A discriminator, and how it is trained. The loss is the non-saturating one: cross-entropy on logits.

    Args:
        discriminator: gives logits of any shape, which are high for what it takes to be real.
        weight: multiplies the model's term.
        lr: the discriminator's rate, which the schedule moves like the model's. None is the optimizer's own.
        r1_weight: the gamma of the R1 penalty, which is gamma / 2 times the squared gradient at real samples.
        r1_every: the penalty is taken once in this many steps, and then weighs this many times as much.
        file: the starting weights: a checkpoint of an adversarial run, or the discriminator's state dict.
        follows_weights: whether fine-tuning takes the discriminator of `weights=` too.
    """

    def __init__(
        self,
        discriminator: nn.Module,
        weight: float = 1.0,
        lr: float | None = None,
        r1_weight: float = 0.0,
        r1_every: int = 1,
        file: str | Path | None = None,
        follows_weights: bool = False,
    ) -> None:
        super().__init__()
        self.discriminator = discriminator
        self.weight = weight
        self.lr = lr
        self.r1_weight = r1_weight
        self.r1_every = r1_every
        self.file = file
        self.follows_weights = follows_weights
        self._is_started = False
        self._is_stepwise = offers(discriminator, Stepwise)
        self._is_r1_step = bool(r1_weight)

    def start(self) -> None:
        """Read `file`, unless that is done or saved weights have been loaded."""
        if self.file is not None and not self._is_started:
            load_exactly(self.discriminator, _discriminator_in(self.file), self.file)
            log.info("The discriminator starts from %s.", self.file)
        self._is_started = True

    def fine_tune_from(self, state: Mapping[str, Tensor], source: Path) -> None:
        """Take the discriminator that came with the model's weights, if it is wanted and fits."""
        if not self.follows_weights:
            return
        shapes = {name: each.shape for name, each in self.discriminator.state_dict().items()}
        if shapes == {name: each.shape for name, each in state.items()}:
            self.discriminator.load_state_dict(state)
            log.info("The discriminator starts from that file too.")
        else:
            held = "a discriminator of another shape" if state else "no usable discriminator"
            log.warning("%s holds %s, so a new one starts, and samples get worse at first.", source, held)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._is_started = True
        super()._load_from_state_dict(*args, **kwargs)

    def begin_step(self) -> None:
        if self._is_stepwise:
            cast(Stepwise, self.discriminator).begin_step()

    def set_phase(self, step: int) -> bool:
        """Decide whether this step takes the R1 penalty, and return that."""
        self._is_r1_step = bool(self.r1_weight) and step % self.r1_every == 0
        return self._is_r1_step

    def trained_parameters(self) -> list[nn.Parameter]:
        return [each for each in self.parameters() if each.requires_grad]

    def model_loss(self, fake: Tensor, augment: Augment = unchanged) -> Tensor:
        """Return the model's weighted term. Its gradient reaches `fake`, but not the discriminator."""
        fixed = {name: each.detach() for name, each in self.discriminator.named_parameters()}
        logits = functional_call(self.discriminator, fixed, (augment(fake),))
        return self.weight * functional.softplus(-logits.float()).mean()

    def own_values(self, fake: Tensor, real: Tensor, augment: Augment = unchanged) -> dict[str, Tensor]:
        """Return the discriminator's `loss`, its mean logits for `real` and `fake`, and in some steps `r1`."""
        real_logits = self.discriminator(augment(real.detach())).float()
        fake_logits = self.discriminator(augment(fake.detach())).float()
        values = {
            "loss": functional.softplus(-real_logits).mean() + functional.softplus(fake_logits).mean(),
            "real": real_logits.mean(),
            "fake": fake_logits.mean(),
        }
        if self._is_r1_step:
            values["r1"] = self._squared_gradient(real, augment)
            values["loss"] = values["loss"] + self.r1_weight / 2 * self.r1_every * values["r1"]
        return values

    def _squared_gradient(self, real: Tensor, augment: Augment) -> Tensor:
        real = real.detach().float().requires_grad_()
        # In float32, since no loss scaling protects this gradient from underflow.
        with torch.autocast(real.device.type, enabled=False):
            # A copy, since hooks such as the FLOP counter's fail in `grad` on an input that is a leaf.
            per_sample = self.discriminator(augment(real.clone())).reshape(len(real), -1).mean(1)
            (gradient,) = torch.autograd.grad(per_sample.sum(), real, create_graph=True)
            return gradient.square().sum() / len(real)


def _discriminator_in(source: str | Path) -> dict[str, Tensor]:
    file = read_weights(source)
    checkpoint = Checkpoint(file.contents, file.path)
    if not checkpoint.holds_task:
        return file.tensors(*WRAPPERS)
    if not checkpoint.discriminator:
        raise UserError(
            f"{file.path} holds no discriminator, as its run was not adversarial. Leave it out to start a new one."
        )
    return checkpoint.discriminator
