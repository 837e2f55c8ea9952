"""Ends a run that has stopped improving."""

import logging
from typing import Any, cast

from pydantic import NonNegativeFloat, PositiveInt
from pytorch_lightning import Callback, LightningModule, Trainer

from taskzoo.core.bounds import bounded
from taskzoo.core.task import AnyTask
from taskzoo.engine.plan import direction
from taskzoo.engine.run.progress import improves
from taskzoo.errors import check_choice

log = logging.getLogger(__name__)


class EarlyStopping(Callback):
    """Stops a run that no longer improves.

    Args:
        monitor: the validation metric to watch. Null is the one that picks `best.ckpt`.
        mode: `min`, `max`, or `auto` for the metric's own direction.
        patience: the run stops after this many validations in a row without a gain.
        min_delta: a gain counts only if it is larger than this, in the metric's unit.
    """

    @bounded("callbacks.early_stopping")
    def __init__(
        self, monitor: str, mode: str = "auto", patience: PositiveInt = 5, min_delta: NonNegativeFloat = 0.0
    ) -> None:
        self.monitor = monitor.removeprefix("val/")
        self.mode = mode
        self.patience = patience
        self.min_delta = min_delta
        self.best: float | None = None
        self.stale = 0

    @property
    def state_key(self) -> str:
        return f"EarlyStopping[{self.monitor}]"

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        task = cast(AnyTask, module)
        assert task.scores is not None
        metrics = task.scores.metrics
        check_choice("callbacks.early_stopping.monitor", self.monitor, metrics)
        mode = direction("callbacks.early_stopping.mode", self.mode, type(task), self.monitor)
        if improves(metrics[self.monitor], self.best, mode, self.min_delta):
            self.best = metrics[self.monitor]
            self.stale = 0
        else:
            self.stale += 1
        if self.stale >= self.patience:
            log.info("Stopping early: %s has not improved in %d validations.", self.monitor, self.stale)
            trainer.should_stop = True

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "stale": self.stale}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best = state_dict["best"]
        self.stale = state_dict["stale"]
