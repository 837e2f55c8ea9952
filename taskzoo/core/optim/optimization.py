"""A task's optimizer and its learning rates."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import nn
from torch.optim import Optimizer

from taskzoo.core.checkpoint import Checkpoint
from taskzoo.core.optim.learning_rates import ScheduledRates
from taskzoo.core.parameters import OptimizerFactory, ParameterRules
from taskzoo.core.rates import TorchScheduler
from taskzoo.core.schedules import Schedule
from taskzoo.core.step.loop import policy_of, trainer_of

if TYPE_CHECKING:
    from taskzoo.core.task import AnyTask


@runtime_checkable
class ShardsOptimizer(Protocol):
    """A strategy that divides the optimizer's state among the ranks."""

    def sharded_optimizer(self, make: OptimizerFactory, parameters: list[Any]) -> Optimizer: ...


def auxiliary_parameters(task: "AnyTask") -> list[nn.Parameter]:
    """Return those of `task.auxiliary`: a module that a loss trains, which is saved and resumed but not exported.

    A task that has one builds it in `load_frozen("fit")`.
    """
    auxiliary: nn.Module | None = getattr(task, "auxiliary", None)
    return [] if auxiliary is None else list(auxiliary.parameters())


class Optimization:
    """What `Task.optimize_with` was given."""

    def __init__(
        self,
        task: "AnyTask",
        optimizer: OptimizerFactory,
        schedule: Schedule | TorchScheduler | None,
        rules: ParameterRules,
    ) -> None:
        self.task = task
        self._make = optimizer
        self.torch_scheduler = schedule if isinstance(schedule, TorchScheduler) else None
        self.schedule = schedule if isinstance(schedule, Schedule) else Schedule()
        self.rates = ScheduledRates(self.schedule)
        self.rules = rules

    def make_optimizer(self, parameters: list[Any]) -> Optimizer:
        """Return the chosen optimizer for these parameters or groups, sharded if the strategy does that."""
        trainer = trainer_of(self.task)
        if trainer is not None and isinstance(trainer.strategy, ShardsOptimizer):
            return trainer.strategy.sharded_optimizer(self._make, parameters)
        return self._make(parameters)

    def build_optimizer(self) -> Optimizer:
        task = self.task
        return self.rules.optimizer_for(
            task.model, self.make_optimizer, task.adversary, auxiliary_parameters(task)
        )

    def for_lightning(self) -> OptimizerLRScheduler:
        optimizer = self.build_optimizer()
        if self.torch_scheduler is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": self.torch_scheduler.for_lightning(optimizer)}

    def start(self) -> None:
        trainer = self.task.trainer
        policy_of(trainer).bind_schedule(self.task)
        self.rates.attach(trainer.optimizers[0])
        self.set_rates(trainer.global_step)

    def resume(self) -> None:
        """Go on from an optimizer whose state has just been loaded."""
        self.rates.resume_at(self.task.global_step)
        self.set_rates(self.task.global_step)

    def set_rates(self, step: int) -> None:
        """Give the optimizer the learning rates of the step with this zero-based index."""
        # A scheduler that Lightning steps, such as the one of weight averaging, takes the place of ours.
        if not self.task.trainer.lr_scheduler_configs:
            self.rates.set_for(step)

    def observe(self, metrics: Mapping[str, float]) -> None:
        """Show a validation's scores to a schedule that waits for a plateau."""
        trainer = self.task.trainer
        self.schedule.observe(metrics, trainer.global_step)
        if self.torch_scheduler is not None:
            self.torch_scheduler.observe(trainer.lr_scheduler_configs, metrics)
        self.set_rates(trainer.global_step)

    def save(self, checkpoint: Checkpoint) -> None:
        checkpoint.store_rates(self.schedule.state_dict(), self.rates.outside_factors())

    def load(self, checkpoint: Checkpoint) -> None:
        self.schedule.load_state_dict(checkpoint.schedule)
        self.rates.factors = checkpoint.rate_factors
