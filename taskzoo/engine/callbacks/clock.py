"""Times optimizer steps, apart from validation and saving."""

import statistics
import time
from collections import deque
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

WARM_UP_STEPS = 3
STEPS_REMEMBERED = 10_000


class StepClock(Callback):
    def __init__(self) -> None:
        self.steps: deque[tuple[float, float]] = deque(maxlen=STEPS_REMEMBERED)  # seconds in all, and waiting
        self.restart()

    def restart(self) -> None:
        """Forget the time since the last step."""
        self._step_began = self._batch_ended = time.perf_counter()
        self._waited = 0.0

    def on_train_start(self, *_: Any) -> None:
        self.restart()

    def on_train_batch_start(self, *_: Any) -> None:
        self._waited += time.perf_counter() - self._batch_ended

    def on_train_batch_end(
        self, trainer: Trainer, task: LightningModule, _outputs: Any, _batch: Any, index: int
    ) -> None:
        self._batch_ended = time.perf_counter()
        if (index + 1) % trainer.accumulate_grad_batches == 0:
            self.steps.append((self._batch_ended - self._step_began, self._waited))
            self.restart()

    def warm(self) -> list[tuple[float, float]]:
        return list(self.steps)[min(WARM_UP_STEPS, len(self.steps) - 1) :]

    def median_seconds(self) -> float | None:
        return statistics.median(seconds for seconds, _ in self.warm()) if self.steps else None

    def recent(self, count: int) -> tuple[float, float]:
        """Return the mean seconds of the last `count` steps, and the share of them spent waiting for data."""
        steps = [self.steps[-index] for index in range(1, min(count, len(self.steps)) + 1)]
        total = sum(seconds for seconds, _ in steps)
        return total / len(steps), sum(waited for _, waited in steps) / total
