"""Sends a run's numbers and pictures to the terminal and the loggers."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers import Logger
from torch import Tensor

from taskzoo.core.step.loop import datamodule_of
from taskzoo.core.task import AnyTask
from taskzoo.core.task.optional import lead_metric_of
from taskzoo.engine.callbacks.clock import StepClock
from taskzoo.engine.config.sections import TrainerSettings
from taskzoo.engine.loggers import chosen
from taskzoo.engine.plan import Plan
from taskzoo.engine.run import console
from taskzoo.engine.run.folder import file_name
from taskzoo.engine.run.progress import RunProgress
from taskzoo.io.images import write_image

log = logging.getLogger(__name__)

SLOW_LOADER_SHARE = 0.25
SLOW_LOADER_AFTER_STEPS = 50
WORST_SAMPLES = 20


def save_previews(previews: Mapping[str, Tensor], folder: Path, suffix: str = "") -> dict[str, Path]:
    folder.mkdir(exist_ok=True)
    files = {title: folder / f"{file_name(title + suffix)}.png" for title in previews}
    for title, file in files.items():
        write_image(file, previews[title])
    return files


class Reporter(Callback):
    """Runs on every rank, to average over them. Only rank zero writes."""

    def __init__(
        self, task: AnyTask, plan: Plan, settings: TrainerSettings, clock: StepClock, progress: RunProgress
    ) -> None:
        self.task = task
        self.plan = plan
        self.settings = settings
        self.clock = clock
        self.progress = progress
        self.sums = task.stepper.sums
        self._steps_timed = 0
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
        if not task.stepper.ends_step(index):
            return
        self._steps_timed += 1
        step = trainer.global_step
        if step % self.settings.log_every_n_steps == 0 or step == 1 or self.plan.timing.validates_at(step):
            self._log_row(trainer, step)
        elif task.device.type == "cpu":  # where reading it is no host sync, and steps are slow
            self._note = f"loss {console.number(float(task.stepper.reported['loss']))}"
        self._bar.advance(1, self._note)

    def reduce_sums(self) -> None:
        """Call it on all ranks, also before saving, so that a resumed run's next row covers the steps so far."""
        self.progress.skipped_steps += self.sums.all_reduce()

    def state_dict(self) -> dict[str, Any]:
        return dict(self.sums.totals)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.sums.totals = dict(state_dict)

    def _log_row(self, trainer: Trainer, step: int) -> None:
        seconds, waiting = self.clock.recent(self._steps_timed)
        self.reduce_sums()
        values = {f"train/{name}": mean for name, mean in self.sums.take_means().items()}
        self._steps_timed = 0
        values |= {
            "train/lr": self._rate,
            "train/epoch": step / self.plan.timing.steps_per_epoch,
            "train/skipped_steps": self.progress.skipped_steps,
            "train/samples_per_second": self.plan.batching.total / seconds,
            "train/data_wait": waiting,
        }
        self._note = f"loss {console.number(values['train/loss'])}"
        self._write(trainer, values)
        data = datamodule_of(self.task)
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

    def summarise(self, loggers: list[Logger]) -> None:
        """Close the bar, and send the loggers what is known only at the end."""
        self._bar.close()
        progress = self.progress
        summary = {f"best/{name}": value for name, value in progress.records.items()}
        summary |= {f"baseline/{name}": value for name, value in progress.baseline.items()}
        for baseline, scores in progress.baselines.items():
            summary |= {f"baselines/{baseline}/{name}": value for name, value in scores.items()}
        chosen.log_summary(loggers, summary)
        lead = lead_metric_of(self.task, self.plan.task.arguments)
        scored = self.task.scores.rows if self.task.scores else []
        rows = [row for row in scored if math.isfinite(row.get(lead, math.nan))]
        rows.sort(key=lambda row: row[lead], reverse=not self.task.maximises(lead))
        chosen.log_table(loggers, "val/worst_samples", rows[:WORST_SAMPLES], progress.step)
