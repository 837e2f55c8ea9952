"""A lab's own scheduler, callback and logger, written as for plain Lightning."""

import json
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class InverseRoot(LRScheduler):
    """Holds the rate for `hold` steps, and then lets it fall with the root of the step."""

    def __init__(self, optimizer: Optimizer, hold: int) -> None:
        self.hold = hold
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        return [rate * (self.hold / max(self.hold, self.last_epoch)) ** 0.5 for rate in self.base_lrs]


class SampleCounter(Callback):
    """Logs, after each epoch, how many samples the run has seen."""

    def __init__(self) -> None:
        self.seen = 0

    def on_train_batch_start(self, trainer: Trainer, task: LightningModule, batch: Any, index: int) -> None:
        self.seen += len(batch.name) * trainer.world_size

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        task.log("lab/samples_seen", float(self.seen), sync_dist=True)

    def state_dict(self) -> dict[str, Any]:
        return {"seen": self.seen}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seen = state_dict["seen"]


class JsonLinesLogger(Logger):
    """Appends one line per call to `metrics.jsonl`. The engine passes the run's folder as `save_dir`."""

    name = "jsonl"
    version = 0

    def __init__(self, save_dir: str) -> None:
        super().__init__()
        self.file = Path(save_dir, "metrics.jsonl")

    def log_hyperparams(self, params: Any) -> None:
        """The run's config.yaml has them already."""

    @rank_zero_only
    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        with self.file.open("a") as lines:
            print(json.dumps({"step": step, **metrics}), file=lines)
