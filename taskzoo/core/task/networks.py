"""Looks after a task's networks: its model, the model's moving average, frozen ones and any discriminator."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from taskzoo.core.protocols import HasPretrainedParts, offers
from taskzoo.core.step.ema import update_average
from taskzoo.errors import UserError

if TYPE_CHECKING:
    from taskzoo.core.task import AnyTask


@runtime_checkable
class ShardsWeights(Protocol):
    """A strategy under which a rank may hold only a part of each weight."""

    def whole_copy(self, network: nn.Module) -> nn.Module | None:
        """Return `network` with all its weights, or None if it has them."""


class NetworkSet:
    """`model`, `ema` and `adversary` are submodules of the task. What is kept here is not, and so is not saved."""

    def __init__(self, task: "AnyTask", ema_decay: float | None, ema_warmup: bool) -> None:
        if ema_decay is not None and not 0 <= ema_decay < 1:
            raise UserError(f"task.ema_decay={ema_decay} must be below 1, such as 0.999; null turns it off.")
        self.task = task
        self.ema_decay = ema_decay
        self.ema_warmup = ema_warmup
        self.frozen: list[nn.Module] = []
        #: The model's norm layers whose parameters are frozen, and whose statistics must stay too.
        self.frozen_norms: list[nn.Module] = []
        #: What is scored in the network's place: a whole copy of sharded weights, or `starting_model`.
        self.gathered: nn.Module | None = None
        #: Set by a task that scores the model as it was before the first step, which checkpoints then hold too.
        self.keeps_start = False
        self.starting_model: nn.Module | None = None
        self.stages_loaded: set[str] = set()
        #: Whether the model has its starting values, or saved ones.
        self.is_started = False
        self.is_fine_tuning = False
        self._has_pretrained_parts = offers(task.model, HasPretrainedParts)

    def load_for(self, stage: str) -> None:
        if stage not in self.stages_loaded:
            self.task.load_frozen(stage)
            self.stages_loaded.add(stage)
        if stage == "fit":
            self.add_adversary()

    def add_adversary(self) -> None:
        task = self.task
        if task.adversary is None and (adversary := task.build_adversary()) is not None:
            task.adversary = adversary.to(task.device)

    def start(self, is_fine_tuning: bool = False) -> None:
        """Give the trained networks their starting values, unless that is done or saved weights are loaded.

        Fine-tuning replaces the pretrained parts, so it does without their download.
        """
        task = self.task
        self.is_fine_tuning |= is_fine_tuning
        if not self.is_started:
            self.is_started = True
            if self._has_pretrained_parts and not is_fine_tuning:
                task.model.load_pretrained()
            task.initialise_model()
            self.restart_average()
        if task.adversary is not None:
            task.adversary.start()

    def restart_average(self) -> None:
        """Make the EMA, if there is one, equal to the model."""
        if self.ema_decay:
            self.task.ema = copy.deepcopy(self.task.model).requires_grad_(False).eval()

    def keep_start(self, saved: Mapping[str, Tensor] | None = None) -> None:
        """Freeze a copy of the model as it is now, or with the `saved` weights of the run's beginning."""
        if not self.keeps_start:
            return
        if self.starting_model is None:
            self.starting_model = self.task.keep_frozen(copy.deepcopy(self.task.model))
        if saved:
            self.starting_model.load_state_dict(saved)

    @contextmanager
    def as_at_start(self) -> Iterator[None]:
        """Within a validation, make `starting_model` the task's `network`."""
        scored, self.gathered = self.gathered, self.starting_model
        try:
            yield
        finally:
            self.gathered = scored

    def update_average(self, step: int) -> None:
        if self.task.ema is not None and self.ema_decay:
            ramp = (1 + step) / (10 + step) if self.ema_warmup else 1.0
            update_average(self.task.ema, self.task.model, min(self.ema_decay, ramp))

    def keep_eval_modes(self) -> None:
        """Undo what `train()` does to the modules that never train."""
        for module in (self.task.ema, *self.frozen_norms):
            if module is not None:
                module.eval()

    def begin_inference(self) -> None:
        """Give every rank the buffers and the weights that a checkpoint would hold."""
        trainer = self.task.trainer
        if trainer.world_size > 1 and trainer.state.fn == "fit":
            for buffer in self.task.buffers():
                torch.distributed.broadcast(buffer, 0)
        if isinstance(trainer.strategy, ShardsWeights):
            self.gathered = trainer.strategy.whole_copy(self.task.network)

    def end_inference(self) -> None:
        self.gathered = None
