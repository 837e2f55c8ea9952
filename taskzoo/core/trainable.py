"""The training step that all tasks share, with its optimizer, rates and moving average."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, NamedTuple, Self

import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from taskzoo.core.adversarial import Adversary
from taskzoo.core.checkpoint import Checkpoint
from taskzoo.core.data import DataModule
from taskzoo.core.ema import update_average
from taskzoo.core.loading import BatchT
from taskzoo.core.networks import ModelT, NetworkOwner
from taskzoo.core.parameters import OptimizerFactory, ParameterRules
from taskzoo.core.rates import ScheduledRates, TorchScheduler
from taskzoo.core.schedules import Schedule
from taskzoo.core.seeds import derive_seed
from taskzoo.errors import UserError


class ExtraLoss(NamedTuple):
    """A loss of the user's own, called with the prediction and the target."""

    function: Callable[[Tensor, Tensor], Tensor]
    weight: float = 1.0


def total_loss(terms: Mapping[str, Tensor]) -> Tensor:
    return torch.stack([term.float() for term in terms.values()]).sum()


class Trainable(NetworkOwner[ModelT], Generic[BatchT, ModelT]):
    """Owns Lightning's training hooks, so that a task only says what its loss is."""

    def __init__(
        self, model: ModelT, extra_losses: Mapping[str, ExtraLoss] | None = None, **shared: Any
    ) -> None:
        super().__init__(model, **shared)
        self.extra_losses = dict(extra_losses or {})
        for loss in self.extra_losses.values():
            if isinstance(loss.function, nn.Module):
                self.keep_frozen(loss.function)
        self.adversary: Adversary | None = None
        self._adversary_losses: list[Tensor] = []  # of the batch under way
        self.optimize_with(partial(torch.optim.AdamW, lr=1e-4))
        #: Under the engine, the plan sets the schedule's length, and numbers are averaged before they are logged.
        self.under_engine = False
        self.reported: dict[str, Tensor] = {}
        self.gradient_norm = torch.zeros(())

    def loss(self, batch: BatchT) -> dict[str, Tensor]:
        raise NotImplementedError

    def extra_terms(self, prediction: Tensor, target: Tensor) -> dict[str, Tensor]:
        """Return the user's own losses, weighted. `loss` and `validation_loss` add them to their terms."""
        return {
            name: loss.weight * loss.function(prediction, target).mean()
            for name, loss in self.extra_losses.items()
        }

    def build_adversary(self) -> Adversary | None:
        """Return a new discriminator for `adversarial_terms`, or None. Only training asks; read no files here."""
        return None

    def adversarial_terms(self, fake: Tensor, real: Tensor, shown: Tensor | None = None) -> dict[str, Tensor]:
        """From `loss`: return the model's term `gan`, and have the discriminator trained in the same step.

        There is no term in validation, since the loss of a moving opponent cannot rank checkpoints.

        Args:
            fake: what the model made, which should pass for real.
            real: samples of the real thing.
            shown: the fakes that the discriminator learns from, if they are not `fake`.
        """
        if self.adversary is None or not (self.training and torch.is_grad_enabled()):
            return {}
        term = self.adversary.model_loss(fake)
        values = self.adversary.own_values(fake if shown is None else shown, real, self.global_step)
        self._adversary_losses.append(values["loss"])
        for name, value in values.items():
            self.report(f"discriminator_{name}", value)
        return {"gan": term}

    def load_for(self, stage: str) -> None:
        super().load_for(stage)
        if stage == "fit":
            self._add_adversary()

    def _add_adversary(self) -> None:
        if self.adversary is None and (adversary := self.build_adversary()) is not None:
            self.adversary = adversary.to(self.device)

    def start_model(self, is_fine_tuning: bool = False) -> None:
        super().start_model(is_fine_tuning)
        if self.adversary is not None:
            self.adversary.start()

    def step_loss(self, batch: BatchT) -> Tensor:
        """Return what a step differentiates: the sum of `loss`, and any discriminator's. It fills `reported`."""
        self.reported = {}
        self._adversary_losses = []
        terms = self.loss(batch)
        if unused := self.extra_losses.keys() - terms.keys():
            raise UserError(
                f"task.losses.{min(unused)} would have no effect: {type(self).__name__}.loss does not use it. "
                "Add self.extra_terms(prediction, target) to the terms that it returns."
            )
        if self.adversary is not None and not self._adversary_losses:
            raise UserError(
                f"{type(self).__name__} builds a discriminator, but its loss does not use it. "
                "Add self.adversarial_terms(fake, real) to the terms that it returns."
            )
        total = total_loss(terms)
        self.reported = {
            "loss": total.detach(),
            **{f"loss_{name}": term.detach() for name, term in terms.items()},
            **self.reported,
        }
        while self._adversary_losses:
            total = total + self._adversary_losses.pop()
        return total

    def report(self, name: str, value: Tensor) -> None:
        """From `loss`: log a scalar that is not trained on. NaN means that this batch has no value."""
        self.reported[name] = value.detach()

    def optimize_with(
        self,
        optimizer: OptimizerFactory,
        schedule: Schedule | TorchScheduler | None = None,
        parameters: ParameterRules | None = None,
    ) -> None:
        """Choose how the model is trained.

        Args:
            optimizer: makes the optimizer from the parameters, or from their groups if there are several.
            schedule: how the rate moves. By default it is left alone.
            parameters: which parameters are frozen, and which have a rate or a decay of their own.
        """
        self.make_optimizer = optimizer
        self.torch_scheduler = schedule if isinstance(schedule, TorchScheduler) else None
        self.schedule = schedule if isinstance(schedule, Schedule) else Schedule()
        self.rates = ScheduledRates(self.schedule)
        self.parameter_rules = parameters or ParameterRules()
        self._frozen_norms = self.parameter_rules.freeze_in(self.model)
        for norm in self._frozen_norms:
            norm.eval()

    def build_optimizer(self) -> Optimizer:
        return self.parameter_rules.optimizer_for(self.model, self.make_optimizer, self.adversary)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in self._frozen_norms:
            norm.eval()
        return self

    def observe_validation(self, metrics: Mapping[str, float]) -> None:
        """Let a schedule that waits for a plateau see these scores."""
        self.schedule.observe(metrics, self.global_step)
        if self.torch_scheduler is not None:
            self.torch_scheduler.observe(self.trainer.lr_scheduler_configs, metrics)
        self.set_rates(self.global_step)

    def set_rates(self, step: int) -> None:
        """Give the optimizer the rates of the step with this zero-based index."""
        # A scheduler that Lightning steps, such as the one of weight averaging, takes the place of ours.
        if not self.trainer.lr_scheduler_configs:
            self.rates.set_for(step)

    def ends_step(self, batch_index: int) -> bool:
        """Whether this micro-batch is the last of its optimizer step."""
        return (batch_index + 1) % self.trainer.accumulate_grad_batches == 0

    @property
    def data_module(self) -> DataModule[Any, Any] | None:
        """The Trainer's DataModule, if it is one of ours."""
        try:
            data = self.trainer.datamodule  # type: ignore[attr-defined]
        except RuntimeError:  # there is no Trainer
            return None
        return data if isinstance(data, DataModule) else None

    # Lightning's hooks.

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self.build_optimizer()
        if self.torch_scheduler is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": self.torch_scheduler.for_lightning(optimizer)}

    def on_fit_start(self) -> None:
        trainer = self.trainer
        steps_per_epoch = 1
        if (data := self.data_module) is not None:
            global_batch = data.batch_size * trainer.world_size * trainer.accumulate_grad_batches
            steps_per_epoch = math.ceil(len(data.items["train"]) / global_batch)
        total = trainer.max_steps if trainer.max_steps > 0 else (trainer.max_epochs or 1) * steps_per_epoch
        if not self.under_engine:
            self.schedule.bind(total, steps_per_epoch)
        self.rates.attach(trainer.optimizers[0])
        self.set_rates(self.global_step)

    def on_train_batch_start(self, _batch: BatchT, index: int) -> None:
        micro_batch = index % self.trainer.accumulate_grad_batches
        run_seed = self.data_module.seed if self.data_module else 0
        seed = derive_seed(run_seed, self.global_step, micro_batch, self.global_rank)
        # Not torch.manual_seed, which walks the Python stack for every device kind that is not in use.
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        if self.rates.step != self.global_step:  # the first step after Lightning has loaded a checkpoint
            self.rates.resume_at(self.global_step)
            self.set_rates(self.global_step)
        if self.adversary is not None and micro_batch == 0:
            self.adversary.begin_step()

    def training_step(self, batch: BatchT, _index: int) -> dict[str, Tensor]:
        total = self.step_loss(batch)
        values = {f"train/{name}": value for name, value in self.reported.items()}
        if self.under_engine:
            self.trainer.callback_metrics.update(values)
        else:
            self.log_dict(values, batch_size=1, logger=bool(self.loggers))
        # A loss that is not finite can have finite gradients; this factor spoils them, so the step is skipped.
        return {"loss": total * (1 + 0 * total.detach())}

    def optimizer_step(self, epoch: int, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        step = self.global_step
        super().optimizer_step(epoch, batch_idx, *args, **kwargs)
        if not self.ends_step(batch_idx):  # DeepSpeed comes by on every micro-batch
            return
        # Here, because later hooks run after a checkpoint of this step is saved.
        self.set_rates(step + 1)
        if self.ema is not None and self.ema_decay:
            ramp = (1 + step) / (10 + step) if self.ema_warmup else 1.0
            update_average(self.ema, self.model, min(self.ema_decay, ramp))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        Checkpoint(checkpoint).store_rates(self.schedule.state_dict(), self.rates.outside_factors())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = Checkpoint(checkpoint)
        self.schedule.load_state_dict(saved.schedule)
        self.rates.factors = saved.rate_factors
        if saved.discriminator:  # Lightning loads every tensor of the file, also where it does not train
            self._add_adversary()
