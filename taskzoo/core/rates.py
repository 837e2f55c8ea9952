"""Lets one of torch's schedulers set the learning rates."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pytorch_lightning.utilities.types import LRSchedulerConfig, LRSchedulerConfigType
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from taskzoo.errors import check_choice


@dataclass(frozen=True)
class TorchScheduler:
    """A scheduler of torch's kind, for `Task.optimize_with`.

    Args:
        make: builds the scheduler from the optimizer.
        interval: `step` or `epoch`, after which it is stepped.
        monitor: the score that ReduceLROnPlateau gets. That one is stepped at each validation instead.
    """

    make: Callable[[Optimizer], LRScheduler]
    interval: str = "step"
    monitor: str = "loss"

    def __post_init__(self) -> None:
        check_choice("scheduler.interval", self.interval, ("step", "epoch"))

    def for_lightning(self, optimizer: Optimizer) -> LRSchedulerConfigType:
        scheduler = self.make(optimizer)
        if isinstance(scheduler, ReduceLROnPlateau):  # `observe` steps it, so Lightning never must
            return {"scheduler": scheduler, "monitor": self.monitor, "frequency": sys.maxsize}
        return {"scheduler": scheduler, "interval": self.interval}

    def observe(self, running: Sequence[LRSchedulerConfig], metrics: Mapping[str, float]) -> None:
        for each in running:
            if isinstance(each.scheduler, ReduceLROnPlateau):
                monitor = self.monitor.removeprefix("val/")
                check_choice("scheduler.monitor", monitor, metrics)
                each.scheduler.step(metrics[monitor])
