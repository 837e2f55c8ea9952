"""Gives a resumed run's optimizer, schedulers and callbacks their saved state."""

import warnings
from typing import Any, NamedTuple, cast

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import StochasticWeightAveraging, Timer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from taskzoo.core.checkpoint import Checkpoint
from taskzoo.core.schedules import Plateau
from taskzoo.core.task import AnyTask
from taskzoo.engine.distributed.portable import PortableStrategy
from taskzoo.engine.lightning_compat import has_begun


class ChangedScores(NamedTuple):
    """The metrics whose values from before resuming do not compare with those to come."""

    metrics: tuple[str, ...] = ()
    all: bool = False

    def includes(self, monitor: object) -> bool:
        return monitor is not None and (self.all or str(monitor).removeprefix("val/") in self.metrics)


class Restorer(Callback):
    """Goes first among the callbacks, since the others expect their state before their first hook.

    Whatever waits for a better value of a `changed` metric starts anew, as its best one no longer compares.
    """

    def __init__(
        self, checkpoint: Checkpoint, recipe: dict[str, Any], steps_per_epoch: int, changed: ChangedScores
    ) -> None:
        self.changed = changed
        self.checkpoint = checkpoint
        self.is_same_recipe = checkpoint.description.recipe == recipe
        self.steps_per_epoch = steps_per_epoch

    def on_fit_start(self, trainer: Trainer, task: LightningModule) -> None:
        checkpoint = self.checkpoint
        cast(PortableStrategy, trainer.strategy).restore_optimizer(checkpoint)
        trainer.precision_plugin.on_load_checkpoint(checkpoint.contents)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            callback.on_load_checkpoint(trainer, task, checkpoint.contents)
            if callback.state_key in checkpoint.callback_states and not self._starts_anew(callback):
                callback.load_state_dict(checkpoint.callback_states[callback.state_key])

    def _starts_anew(self, callback: Callback) -> bool:
        if isinstance(callback, Timer):  # it limits one command, or a run that met it could never go on
            return True
        return self.changed.includes(getattr(callback, "monitor", None))

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        task = cast(AnyTask, module)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            # It installs its scheduler when an epoch starts, and this epoch started before the checkpoint.
            if isinstance(callback, StochasticWeightAveraging) and has_begun(callback):
                callback.on_train_epoch_start(trainer, task)
        running = trainer.lr_scheduler_configs
        saved = self.checkpoint.scheduler_states
        if self.is_same_recipe and len(running) == len(saved):
            cast(PortableStrategy, trainer.strategy).restore_group_settings(self.checkpoint.group_settings)
            for config, state in zip(running, saved, strict=True):
                config.scheduler.load_state_dict(state)
        else:
            self._replay(trainer)
        _forget_plateaus(trainer, task, self.changed)
        task.optimization.resume()
        self.checkpoint.contents.clear()  # it is as large as the model and the optimizer together

    def _replay(self, trainer: Trainer) -> None:
        """Step a new or changed scheduler as often as it would have been by now."""
        for config in trainer.lr_scheduler_configs:
            periods = trainer.global_step // (self.steps_per_epoch if config.interval == "epoch" else 1)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for _ in range(0 if config.reduce_on_plateau else periods // config.frequency):
                    config.scheduler.step()  # type: ignore[call-arg]


def _forget_plateaus(trainer: Trainer, task: AnyTask, changed: ChangedScores) -> None:
    schedule = task.optimization.schedule
    if isinstance(schedule, Plateau) and changed.includes(schedule.monitor):
        schedule.best = None
    for config in trainer.lr_scheduler_configs:
        if isinstance(config.scheduler, ReduceLROnPlateau) and changed.includes(config.monitor):
            config.scheduler.best = config.scheduler.mode_worse
