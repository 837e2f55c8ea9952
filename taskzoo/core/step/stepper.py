"""One training step, in the order in which it runs.

Each micro-batch goes through `begin`, `forward` and Lightning's backward pass. The last one of a step then goes
through `update`, and `step` ends it.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from taskzoo.core.seeds import derive_seed
from taskzoo.core.step.gradients import clip_gradients, step_if_finite
from taskzoo.core.step.loop import datamodule_of, policy_of
from taskzoo.core.step.sums import GRADIENT_NORM, RunningSums
from taskzoo.core.trainable import total_loss
from taskzoo.errors import UserError

if TYPE_CHECKING:
    from taskzoo.core.task import AnyTask


@runtime_checkable
class HasPhases(Protocol):
    """A task whose loss depends on the step. A recording would freeze what `loss` reads from `global_step`."""

    def set_phase(self, step: int) -> Hashable:
        """Set what `loss` reads in this step. Return a value that is equal wherever `loss` runs the same code."""


@runtime_checkable
class HasRunningState(Protocol):
    """A task with a state that moves once a step. Moved in `loss`, it would depend on how the step is divided."""

    def end_step(self, step: int, reported: Sequence[Mapping[str, Tensor]]) -> None:
        """Move it, after the update and before the EMA. `reported` is of each of this rank's micro-batches."""


class Recorder(Protocol):
    """Replays `Stepper.loss` from recordings."""

    def loss(self, batch: Any) -> Tensor:
        """Give the same result, gradients and `reported`."""

    def release(self) -> None:
        """Free the recordings' memory, until a step needs them again."""


class Stepper:
    """Runs a task's training steps. Nothing here syncs with the host, unless the optimizer is not fused."""

    def __init__(self, task: "AnyTask") -> None:
        self.task = task
        self._phased = task if isinstance(task, HasPhases) else None
        self._stateful = task if isinstance(task, HasRunningState) else None
        #: Micro-batches of one phase and one shape run the same operations in `loss`.
        self.phase: Hashable = None
        self.recorder: Recorder | None = None
        #: What the last micro-batch logs, by name.
        self.reported: dict[str, Tensor] = {}
        self._reported_in_step: list[dict[str, Tensor]] = []
        self.discriminator_losses: list[Tensor] = []
        #: Of the last step, before clipping. If it is not finite, that step was skipped.
        self.gradient_norm = torch.zeros(())
        self.sums = RunningSums()

    def begin(self, index: int) -> None:
        """Seed the micro-batch with this index in its epoch, so that no random state needs saving."""
        task = self.task
        micro_batch = index % task.trainer.accumulate_grad_batches
        data = datamodule_of(task)
        seed = derive_seed(data.seed if data else 0, task.global_step, micro_batch, task.global_rank)
        # Not torch.manual_seed, which walks the Python stack for every device kind that is not in use.
        torch.default_generator.manual_seed(seed)
        if task.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        if task.optimization.rates.step != task.global_step:  # Lightning has just loaded a checkpoint
            task.optimization.resume()
        if task.adversary is not None and micro_batch == 0:
            task.adversary.begin_step()

    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Compute and log a micro-batch's loss, and return it for the backward pass."""
        task = self.task
        self.set_phase(task.global_step)
        total = task.step_loss(batch)
        self.sums.pending.append(self.reported)
        if self._stateful is not None:
            self._reported_in_step.append(self.reported)
        policy_of(task.trainer).log_training(
            task, {f"train/{name}": each for name, each in self.reported.items()}
        )
        # A loss that is not finite can have finite gradients. This factor makes them NaN, and the all-reduce
        # spreads that, so that `update` skips the step on every rank.
        return {"loss": total * (1 + 0 * total.detach())}

    def set_phase(self, step: int) -> None:
        parts = (self._phased, self.task.adversary)
        self.phase = tuple(each.set_phase(step) for each in parts if each is not None)

    def loss(self, batch: Any) -> Tensor:
        """The part that can be traced or recorded as one graph. Its only outputs are its result and `reported`."""
        task = self.task
        self.reported = {}
        self.discriminator_losses = []
        terms = task.loss(batch)
        if unused := [name for name in task.extra_losses if name not in terms]:
            raise UserError(
                f"task.losses.{min(unused)} would have no effect: {type(task).__name__}.loss does not use it. "
                "Add self.extra_terms(prediction, target) to the terms that it returns."
            )
        if task.adversary is not None and not self.discriminator_losses:
            raise UserError(
                f"{type(task).__name__} builds a discriminator, but its loss does not use it. "
                "Add self.adversarial_terms(fake, real) to the terms that it returns."
            )
        total = total_loss(terms)
        logged = {f"loss_{name}": term.detach() for name, term in terms.items()}
        self.reported = {"loss": total.detach(), **logged, **self.reported}
        while self.discriminator_losses:
            total = total + self.discriminator_losses.pop()
        return total

    def update(self, optimizer: Any, clip: float | None, clip_by: str) -> None:
        """Clip, then update or skip. The engine's precision plugin calls it, with the gradients unscaled.

        DeepSpeed and a user's own Trainer do this part themselves.
        """
        discriminator = self.task.adversary.parameters() if self.task.adversary else ()
        self.gradient_norm = clip_gradients(optimizer, clip, clip_by, discriminator)
        step_if_finite(optimizer, self.gradient_norm)

    def step(self, index: int, optimizer: Any, closure: Callable[[], Any] | None) -> None:
        """Run the last micro-batch and the update. Then move the learning rates, any state, the EMA and the sums."""
        task = self.task
        step = task.global_step
        optimizer.step(closure=closure)
        if not self.ends_step(index):  # DeepSpeed comes here on every micro-batch
            return
        # Not in a later hook, since those run after a checkpoint of this step is saved.
        task.optimization.set_rates(step + 1)
        if self._stateful is not None:
            self._stateful.end_step(step, self._reported_in_step)
            self._reported_in_step = []
        task.network_set.update_average(step)
        self.sums.pending.append({GRADIENT_NORM: self.gradient_norm})

    def ends_step(self, index: int) -> bool:
        """Whether the micro-batch with this index is the last of its step."""
        return (index + 1) % self.task.trainer.accumulate_grad_batches == 0
