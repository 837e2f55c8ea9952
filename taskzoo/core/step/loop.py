"""What a task asks of the Trainer that runs it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from taskzoo.core.data import AnyData, DataModule, loaders

if TYPE_CHECKING:
    from taskzoo.core.task import AnyTask


class LoopPolicy:
    """What depends on the training loop. These suit Lightning's own loop; the engine's loop overrides them."""

    def bind_schedule(self, task: "AnyTask") -> None:
        """Tell the schedule how long the run and its epochs are."""
        trainer = task.trainer
        data = datamodule_of(task)
        steps_per_epoch = 1 if data is None else loaders.steps_per_epoch(data)
        total = trainer.max_steps if trainer.max_steps > 0 else (trainer.max_epochs or 1) * steps_per_epoch
        task.optimization.schedule.bind(total, steps_per_epoch)

    def log_training(self, task: "AnyTask", values: Mapping[str, Tensor]) -> None:
        """Pass on one micro-batch's values."""
        task.log_dict(values, batch_size=1, logger=bool(task.loggers))
        task.stepper.sums.pending.clear()  # Lightning logs single batches, so nothing would read them

    def log_validation(self, task: "AnyTask", metrics: Mapping[str, float]) -> None:
        """Pass a validation's scores on to the loggers, and to a schedule that waits for a plateau."""
        trainer = task.trainer
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            task.optimization.observe(metrics)
        prefix = "test" if trainer.testing else "val"
        task.log_dict({f"{prefix}/{name}": each for name, each in metrics.items()}, logger=bool(task.loggers))


def policy_of(trainer: Trainer) -> LoopPolicy:
    return trainer.fit_loop if isinstance(trainer.fit_loop, LoopPolicy) else LoopPolicy()


def trainer_of(task: LightningModule) -> Trainer | None:
    try:
        return task.trainer
    except RuntimeError:  # none is attached
        return None


def datamodule_of(task: LightningModule) -> AnyData | None:
    """Return the Trainer's DataModule, if there is one and it is one of ours."""
    data = getattr(trainer_of(task), "datamodule", None)
    return data if isinstance(data, DataModule) else None
