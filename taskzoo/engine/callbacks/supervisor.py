"""Decides, at each step and alike on all ranks, whether to validate, save or stop."""

import dataclasses
import math
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from taskzoo.core.loading import STOP_SIGNALS
from taskzoo.engine import checkpoints
from taskzoo.engine.callbacks.clock import StepClock
from taskzoo.engine.cluster import Cluster
from taskzoo.engine.config.nested import Config
from taskzoo.engine.failures import Interrupted
from taskzoo.engine.plan import Plan
from taskzoo.engine.progress import RunProgress
from taskzoo.engine.strategies.optimizer_state import restore_optimizer
from taskzoo.errors import UserError

IMPATIENT_AFTER_SECONDS = 2


class StopRequest:
    """Remembers a signal until the step ends. Ctrl-C pressed again later ends the process at once."""

    def __init__(self) -> None:
        self.number, self._time = 0, 0.0
        for number in STOP_SIGNALS:
            signal.signal(number, self._note)

    def _note(self, number: int, _frame: object) -> None:
        if not self.number:
            self.number, self._time = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._time > IMPATIENT_AFTER_SECONDS:
            os._exit(130)


class Supervisor(Callback):
    """Goes last among the callbacks, so that a checkpoint holds what the others did in its step."""

    def __init__(
        self,
        config: Config,
        plan: Plan,
        cluster: Cluster,
        progress: RunProgress,
        clock: StepClock,
        entry: dict[str, Any],
        resumed: dict[str, Any] | None,
    ) -> None:
        self.config, self.plan, self.cluster = config, plan, cluster
        self.progress, self.clock, self.entry, self.resumed = progress, clock, entry, resumed
        self.last = Path(config["run_dir"]) / "checkpoints" / checkpoints.LAST
        self.stop_request = StopRequest()
        self._saved_at = time.monotonic()
        self._bad_steps = torch.zeros((), dtype=torch.int64, device=cluster.device)

    def on_fit_start(self, trainer: Trainer, task: Any) -> None:
        """Lightning's own resume counts micro-batches, so it would tie a run to its device count."""
        checkpoint, self.resumed = self.resumed, None
        if checkpoint is None:
            return
        optimizer_progress = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer
        optimizer_progress.step.total.ready = optimizer_progress.step.total.completed = self.progress.step
        state = checkpoint["optimizer_states"][0]
        if restore := getattr(trainer.strategy, "restore_optimizer", None):
            restore(state)
        else:
            restore_optimizer(trainer.optimizers[0], state)
        trainer.precision_plugin.on_load_checkpoint(checkpoint)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if callback.state_key in checkpoint["callbacks"]:
                callback.load_state_dict(checkpoint["callbacks"][callback.state_key])
        checkpoint.clear()

    def on_train_batch_end(self, trainer: Trainer, task: Any, _outputs: Any, _batch: Any, index: int) -> None:
        trainer.val_check_batch = sys.maxsize
        if not task.ends_step(index):
            return
        step = self.progress.step = trainer.global_step
        minutes, plan = self.config["checkpoint"]["every_minutes"], self.plan
        overdue = bool(minutes) and time.monotonic() - self._saved_at > 60 * minutes
        stop, overdue_anywhere = self.cluster.largest([self.stop_request.number, overdue])
        due = overdue_anywhere or any(
            period and step % period == 0 for period in (plan.save_every, plan.keep_every)
        )
        validates = plan.validates_at(step)
        self._bad_steps = (self._bad_steps + 1) * ~task.gradient_norm.isfinite()
        # On a GPU, reading the count waits for it, so that is done only when something else does too.
        looks = self.cluster.accelerator == "cpu" or step % self.config["trainer"]["log_every_n_steps"] == 0
        healthy = self._check_health(step) if looks or due or validates else True
        if stop:
            self._save_and_stop(trainer, stop)
        if validates:
            trainer.val_check_batch = 1
        elif due and healthy:
            self._save(trainer)

    def _check_health(self, step: int) -> bool:
        """Stop if steps have been skipped for too long, or up to the end. Return whether the last was taken."""
        bad, most = int(self._bad_steps), self.config["trainer"]["max_nonfinite_steps"]
        finding_loss_scale = self.config["precision"] == "16"
        if step == self.plan.max_steps and not finding_loss_scale:
            most = min(most, 2, step)
        if bad >= most:
            what = f"The loss or its gradient has been non-finite since step {step - bad + 1}; stopped at step {step}"
            raise UserError(checkpoints.non_finite_message(what))
        return bad == 0 or finding_loss_scale

    def on_validation_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if stop := self.cluster.largest([self.stop_request.number])[0]:
            self._save_and_stop(trainer, stop)  # the resumed run begins with this validation

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        progress, scores = self.progress, task.scores
        if not math.isfinite(scores.metrics["loss"]):
            what = f"The validation loss is non-finite at step {progress.step}"
            raise UserError(checkpoints.non_finite_message(what))
        checkpoint = self.config["checkpoint"]
        progress.record(scores, checkpoint["monitor"], checkpoint["mode"], task)
        if progress.step % self.plan.validate_every == 0:  # a run's end must not change an extended run
            task.schedule.observe(scores.metrics, progress.step)
        progress.stopped_early_of = self.plan.max_steps if trainer.should_stop else None
        self._save(trainer, [checkpoints.BEST] if progress.best_step == progress.step else [])

    def _save_and_stop(self, trainer: Trainer, signal_number: int) -> None:
        self._save(trainer)
        raise Interrupted(signal_number)

    def _save(self, trainer: Trainer, copies: list[str] | None = None) -> None:
        step, copies = self.progress.step, copies or []
        if self.plan.keep_every and step and step % self.plan.keep_every == 0:
            copies.append(checkpoints.numbered(step))
        self.progress.seconds_per_step = self.clock.median_seconds() or self.progress.seconds_per_step
        trainer.save_checkpoint(self.last, storage_options=copies)
        self._saved_at = time.monotonic()
        self.clock.restart()

    def on_save_checkpoint(self, trainer: Trainer, _task: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["taskzoo"] = self.entry | {"step": self.progress.step}
        checkpoint["progress"] = dataclasses.asdict(self.progress)
