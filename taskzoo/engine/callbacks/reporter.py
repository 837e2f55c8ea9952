"""Sends a run's numbers and pictures to the terminal and the loggers."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers import Logger
from torch import Tensor

from taskzoo.core.distributed import gather_objects
from taskzoo.core.task import AnyTask
from taskzoo.engine.callbacks.clock import StepClock
from taskzoo.engine.config.settings import TrainerSettings
from taskzoo.engine.loggers import chosen
from taskzoo.engine.plan import Plan
from taskzoo.engine.run import console
from taskzoo.engine.run.progress import RunProgress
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
    """Runs on every rank, to average over them. Only rank zero writes."""

    def __init__(self, task: AnyTask, plan: Plan, settings: TrainerSettings, clock: StepClock) -> None:
        self.task = task
        self.plan = plan
        self.settings = settings
        self.clock = clock
        self._window: list[dict[str, Tensor]] = []  # on the device: reading a value would wait for it
        self._bar = console.Progress(0, "step", shown=False)
        self._note = ""
        self._rate = 0.0
        self._warned_of_loader = False

    def on_train_start(self, trainer: Trainer, _task: LightningModule) -> None:
        is_shown = (
            trainer.is_global_zero and self.settings.enable_progress_bar and not trainer.progress_bar_callback
        )
        self._bar = console.Progress(self.plan.timing.max_steps, "step", trainer.global_step, is_shown)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._rate = float(trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_batch_end(
        self, trainer: Trainer, _task: LightningModule, _outputs: Any, _batch: Any, index: int
    ) -> None:
        task = self.task
        self._window.append(task.reported)
        if not task.ends_step(index):
            return
        self._window.append({"grad_norm": task.gradient_norm})
        step = trainer.global_step
        if step % self.settings.log_every_n_steps == 0 or step == 1 or self.plan.timing.validates_at(step):
            self._log_window(trainer, step)
        elif task.device.type == "cpu":  # where reading it costs no wait, and steps are slow
            self._note = f"loss {console.number(float(task.reported['loss']))}"
        self._bar.advance(1, self._note)

    def _log_window(self, trainer: Trainer, step: int) -> None:
        seconds, waiting = self.clock.recent(sum("grad_norm" in each for each in self._window))
        values = {f"train/{name}": mean for name, mean in _means_over_ranks(self._window).items()}
        self._window = []
        values |= {
            "train/lr": self._rate,
            "train/epoch": step / self.plan.timing.steps_per_epoch,
            "train/samples_per_second": self.plan.batching.total / seconds,
            "train/data_wait": waiting,
        }
        self._note = f"loss {console.number(values['train/loss'])}"
        self._write(trainer, values)
        data = self.task.data_module
        if data and not data.demo:  # a demo's network is so small that loading always shows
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

    def _write(self, trainer: Trainer, values: dict[str, float]) -> None:
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.log_metrics(values, trainer.global_step)
            logger.save()

    def on_validation_end(self, trainer: Trainer, _task: LightningModule) -> None:
        scores = self.task.scores
        if scores is None or not trainer.is_global_zero:
            return
        step = trainer.global_step
        self._write(trainer, {f"val/{name}": value for name, value in scores.metrics.items()})
        files = save_previews(scores.previews, self.plan.run_dir / "previews", f"_{step:08d}")
        chosen.log_pictures(trainer.loggers, {f"val/{title}": file for title, file in files.items()}, step)
        shown = dict.fromkeys((self.plan.monitor.metric, "loss"))
        log.info(
            "step %d  %s",
            step,
            "  ".join(f"val/{name} {console.number(scores.metrics.get(name))}" for name in shown),
        )

    def summarise(self, loggers: list[Logger], progress: RunProgress) -> None:
        """Close the bar, and send the loggers what is known only at the end."""
        self._bar.close()
        summary = {f"best/{name}": value for name, value in progress.records.items()}
        summary |= {f"baseline/{name}": value for name, value in progress.baseline.items()}
        chosen.log_summary(loggers, summary)
        lead = self.task.lead_metric
        scored = self.task.scores.rows if self.task.scores else []
        rows = [row for row in scored if math.isfinite(row.get(lead, math.nan))]
        rows.sort(key=lambda row: row[lead], reverse=not self.task.maximises(lead))
        chosen.log_table(loggers, "val/worst_samples", rows[:WORST_SAMPLES], progress.step)


def _means_over_ranks(window: list[dict[str, Tensor]]) -> dict[str, float]:
    """A skipped step's NaN stays out of its mean, unless there is nothing else."""
    own = {}
    for name in dict.fromkeys(name for values in window for name in values):
        stack = torch.stack([values[name].float() for values in window if name in values])
        finite = stack[stack.isfinite()]
        own[name] = (float(finite.double().sum()), len(finite))
    ranks = gather_objects(own)
    means = {}
    for name in dict.fromkeys(name for sums in ranks for name in sums):
        totals, counts = zip(*(sums[name] for sums in ranks if name in sums), strict=True)
        means[name] = sum(totals) / sum(counts) if any(counts) else math.nan
    return means
