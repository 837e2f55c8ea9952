"""Ends a run that has stopped improving."""

import logging
from typing import Any

from pytorch_lightning import Callback, Trainer

from taskzoo.engine.build import direction
from taskzoo.engine.progress import improves
from taskzoo.errors import check_at_least, check_choice

log = logging.getLogger(__name__)


class EarlyStopping(Callback):
    """Stops after `patience` validations in a row that gain no more than `min_delta`."""

    def __init__(self, monitor: str, mode: str = "auto", patience: int = 5, min_delta: float = 0.0) -> None:
        check_at_least("callbacks.early_stopping.patience", patience)
        self.monitor, self.mode = monitor.removeprefix("val/"), mode
        self.patience, self.min_delta = patience, min_delta
        self.best: float | None = None
        self.stale = 0

    @property
    def state_key(self) -> str:
        return f"EarlyStopping[{self.monitor}]"

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        metrics = task.scores.metrics
        check_choice("callbacks.early_stopping.monitor", self.monitor, metrics)
        mode = direction("callbacks.early_stopping.mode", self.mode, task, self.monitor)
        if improves(metrics[self.monitor], self.best, mode, self.min_delta):
            self.best, self.stale = metrics[self.monitor], 0
        else:
            self.stale += 1
        if self.stale >= self.patience:
            log.info("Stopping early: %s has not improved in %d validations.", self.monitor, self.stale)
            trainer.should_stop = True

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "stale": self.stale}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self.stale = state_dict["best"], state_dict["stale"]
