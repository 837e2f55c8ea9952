"""Sends a run's numbers and pictures to the terminal, `metrics.csv` and the dashboard."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor

from taskzoo.core.distributed import gather_objects
from taskzoo.engine import console
from taskzoo.engine.callbacks.clock import StepClock
from taskzoo.engine.dashboards.base import Dashboard
from taskzoo.engine.history import History
from taskzoo.engine.plan import Plan
from taskzoo.engine.progress import RunProgress
from taskzoo.io.images import write_image

log = logging.getLogger(__name__)

SLOW_LOADER_SHARE = 0.25
SLOW_LOADER_AFTER_STEPS = 50
WORST_SAMPLES = 20


def save_previews(previews: Mapping[str, Tensor], folder: Path, suffix: str = "") -> dict[str, Path]:
    folder.mkdir(exist_ok=True)
    files = {title: folder / f"{title}{suffix}.png" for title in previews}
    for title, file in files.items():
        write_image(file, previews[title])
    return files


class Reporter(Callback):
    """Runs on every rank, to average over them; only rank zero has a `history`, and writes."""

    def __init__(
        self,
        plan: Plan,
        progress: RunProgress,
        clock: StepClock,
        history: History | None,
        dashboard: Dashboard,
        log_every: int,
        monitor: str,
    ) -> None:
        self.plan, self.progress, self.clock = plan, progress, clock
        self.history, self.dashboard = history, dashboard
        self.log_every, self.monitor = log_every, monitor
        self._window: list[dict[str, Tensor]] = []  # on the device: reading a value would wait for it
        self._bar: console.Progress | None = None
        self._note, self._warned_of_loader = "", False

    def on_train_start(self, trainer: Trainer, _task: Any) -> None:
        self._bar = console.Progress(self.plan.max_steps, "step", trainer.global_step, trainer.is_global_zero)

    def on_train_batch_end(self, trainer: Trainer, task: Any, _outputs: Any, _batch: Any, index: int) -> None:
        self._window.append(task.reported)
        if not task.ends_step(index):
            return
        self._window.append({"grad_norm": task.gradient_norm})
        step = trainer.global_step
        if step % self.log_every == 0 or step == 1 or self.plan.validates_at(step):
            self._log_window(task, step)
        elif task.device.type == "cpu":  # where reading it costs no wait, and steps are slow
            self._note = f"loss {console.number(float(task.reported['loss']))}"
        assert self._bar is not None
        self._bar.advance(1, self._note)

    def _log_window(self, task: Any, step: int) -> None:
        names = dict.fromkeys(name for values in self._window for name in values)
        stacks = {
            name: torch.stack([each[name].float() for each in self._window if name in each]) for name in names
        }
        # A skipped step's NaN stays out of the mean, unless there is nothing else.
        finite = {name: stack[stack.isfinite()] for name, stack in stacks.items()}
        ranks = gather_objects(
            {name: (float(each.double().sum()), len(each)) for name, each in finite.items()}
        )
        steps, self._window = len(stacks["grad_norm"]), []
        values = {}
        for name in dict.fromkeys(name for sums in ranks for name in sums):
            total, count = (sum(sums[name][part] for sums in ranks if name in sums) for part in (0, 1))
            values[f"train/{name}"] = total / count if count else math.nan
        seconds, waiting = self.clock.recent(steps)
        values |= {
            "train/lr": task.learning_rate,
            "train/epoch": step / self.plan.steps_per_epoch,
            "train/samples_per_second": self.plan.batching.total / seconds,
            "train/data_wait": waiting,
        }
        self._note = f"loss {console.number(values['train/loss'])}"
        self._write(step, values)
        if not task.trainer.datamodule.demo:  # a demo's network is so small that loading always shows
            self._warn_of_slow_loader()

    def _warn_of_slow_loader(self) -> None:
        if self._warned_of_loader or len(self.clock.steps) < 2 * SLOW_LOADER_AFTER_STEPS:
            return
        if (waiting := self.clock.recent(SLOW_LOADER_AFTER_STEPS)[1]) > SLOW_LOADER_SHARE:
            self._warned_of_loader = True
            log.warning(
                "The loader is the bottleneck: %.0f%% of each step is spent waiting for data. "
                "Raise data.num_workers if cores are free.",
                100 * waiting,
            )

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        if self.history is not None:
            self.history.add(step, values)
            self.dashboard.scalars(values, step)

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        scores, step = task.scores, trainer.global_step
        if self.history is None:
            return
        self._write(step, {f"val/{name}": value for name, value in scores.metrics.items()})
        files = save_previews(scores.previews, self.history.path.with_name("previews"), f"_{step:08d}")
        if files:
            self.dashboard.pictures({f"val/{title}": file for title, file in files.items()}, step)
        shown = {name: scores.metrics.get(name) for name in (self.monitor, "loss")}
        log.info(
            "step %d  %s",
            step,
            "  ".join(f"val/{name} {console.number(value)}" for name, value in shown.items()),
        )

    def summarise(self, task: Any) -> None:
        """Close the bar, and send the dashboard what is known only at the end."""
        if self._bar is not None:
            self._bar.close()
        progress, lead = self.progress, task.lead_metric
        summary = {f"best/{name}": value for name, value in progress.records.items()}
        self.dashboard.summary(
            summary | {f"baseline/{name}": value for name, value in progress.baseline.items()}
        )
        rows = (
            [row for row in task.scores.rows if math.isfinite(row.get(lead, math.nan))] if task.scores else []
        )
        if rows:
            rows.sort(key=lambda row: row[lead], reverse=not task.maximises(lead))
            self.dashboard.table("val/worst_samples", rows[:WORST_SAMPLES], progress.step)
