"""Decides, at each step and alike on all ranks, whether to validate, save or stop."""

import contextlib
import dataclasses
import logging
import math
import os
import signal
import time
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Timer

from taskzoo.core.checkpoint import Checkpoint
from taskzoo.core.signals import stop_signals
from taskzoo.core.step.ema import local_part
from taskzoo.core.task import AnyTask
from taskzoo.engine.callbacks.monitors import check_stock_monitors
from taskzoo.engine.callbacks.reporter import Reporter
from taskzoo.engine.checkpoint import files
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.lightning_compat import may_stop_early
from taskzoo.engine.plan import Plan
from taskzoo.engine.run.failures import Interrupted
from taskzoo.engine.run.offsite import Copier
from taskzoo.engine.run.progress import RunProgress
from taskzoo.errors import DataError, UserError

log = logging.getLogger(__name__)

IMPATIENT_AFTER_SECONDS = 2


class StopRequest:
    """Remembers a signal until the step ends. Ctrl-C pressed again later ends the process at once."""

    def __init__(self) -> None:
        self.number = 0
        self._time = 0.0
        for number in stop_signals():
            signal.signal(number, self._note)

    def _note(self, number: int, _frame: object) -> None:
        if not self.number:
            self.number = number
            self._time = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._time > IMPATIENT_AFTER_SECONDS:
            os._exit(130)


class Supervisor(Callback):
    """Controls the loops of `lightning_compat`. It saves only after every hook of a step or a validation has run."""

    def __init__(
        self,
        task: AnyTask,
        settings: Settings,
        plan: Plan,
        cluster: Cluster,
        progress: RunProgress,
        reporter: Reporter,
        copier: Copier | None = None,
    ) -> None:
        self.task = task
        self.settings = settings
        self.plan = plan
        self.cluster = cluster
        self.progress = progress
        self.reporter = reporter
        self.copier = copier  # only rank zero has one
        self.clock = reporter.clock
        self.stop_request = StopRequest()
        self._saved_at = time.monotonic()
        self._saved_step = progress.step
        self._has_diverged = False
        self._bad_steps = torch.zeros((), dtype=torch.int64, device=cluster.device)
        self._scored_weights = 0.0

    def on_fit_start(self, trainer: Trainer, _task: LightningModule) -> None:
        if len(trainer.optimizers) != 1:
            raise UserError(
                "configure_optimizers must give one optimizer. Use its groups for separate rates."
            )

    def on_train_start(self, _trainer: Trainer, _task: LightningModule) -> None:
        self._scored_weights = self._weights_checksum()

    def after_step(self, trainer: Trainer) -> bool:
        step = self.progress.step = trainer.global_step
        timing = self.plan.timing
        minutes = self.settings.checkpoint.every_minutes or math.inf
        is_overdue = time.monotonic() - self._saved_at > 60 * minutes
        signal_number, overdue, should_stop = self.cluster.all_reduce_max(
            [self.stop_request.number, is_overdue, trainer.should_stop]
        )
        trainer.should_stop = bool(should_stop)
        is_due = overdue or any(
            period and step % period == 0 for period in (timing.save_every, timing.keep_every)
        )
        validates = timing.validates_at(step) or self._stops_early(trainer)
        self._bad_steps = (self._bad_steps + 1) * ~self.task.stepper.gradient_norm.isfinite()
        # On a GPU, reading the count is a host sync, so it waits for a step that has one anyway.
        is_cheap = self.cluster.accelerator == "cpu" or step % self.settings.trainer.log_every_n_steps == 0
        is_healthy = self._check_health(step) if is_cheap or is_due or validates else True
        if signal_number:
            self._save_and_stop(trainer, signal_number)
        if is_due and is_healthy and not validates:
            self._save(trainer)
        return validates

    def _stops_early(self, trainer: Trainer) -> bool:
        return trainer.should_stop and may_stop_early(trainer)

    def _check_health(self, step: int) -> bool:
        """Stop if steps have been skipped for too long, or up to the end. Return whether the last was taken."""
        bad = int(self._bad_steps)
        most = self.settings.trainer.max_nonfinite_steps
        finding_loss_scale = self.plan.precision == "16"
        if step == self.plan.timing.max_steps and not finding_loss_scale:
            most = min(most, 2, step)
        if bad >= most:
            self.reporter.reduce_sums()  # which counts them
            what = f"The loss or its gradient has been non-finite since step {step - bad + 1}; stopped at step {step}"
            raise UserError(files.non_finite_message(what))
        return bad == 0 or finding_loss_scale

    def on_validation_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if signal_number := self.cluster.all_reduce_max([self.stop_request.number])[0]:
            self._save_and_stop(trainer, signal_number)  # the resumed run begins with this validation

    def on_validation_end(self, trainer: Trainer, _task: LightningModule) -> None:
        progress = self.progress
        scores = self.task.scores
        assert scores is not None
        if not math.isfinite(scores.metrics["loss"]):
            self._has_diverged = True
            raise UserError(
                files.non_finite_message(f"The validation loss is non-finite at step {progress.step}")
            )
        is_repeated = progress.validated_step == progress.step
        progress.record(scores, self.plan.monitor.metric, self.plan.monitor.mode, self.task.maximises)
        # The validation at a run's end must not change how a longer run would go on.
        if progress.step % self.plan.timing.validate_every == 0 and not is_repeated:
            self.task.optimization.observe(scores.metrics)

    def on_sanity_check_end(self, trainer: Trainer, _task: LightningModule) -> None:
        check_stock_monitors(trainer.callbacks, list(trainer.callback_metrics))  # type: ignore[attr-defined]
        self.after_validation(trainer)

    def after_validation(self, trainer: Trainer) -> None:
        trainer.should_stop = bool(self.cluster.all_reduce_max([trainer.should_stop])[0])
        is_stopping = self._stops_early(trainer)
        is_out_of_time = is_stopping and self._is_out_of_time(trainer)
        self.progress.stopped_early_of = (
            self.plan.timing.max_steps if is_stopping and not is_out_of_time else None
        )
        self._scored_weights = self._weights_checksum()
        self._save(trainer, self._is_best())
        if is_out_of_time and self.progress.step < self.plan.timing.max_steps:
            log.info("The time that this command was given is up.")
            self._stop(signal.SIGTERM)

    def _is_out_of_time(self, trainer: Trainer) -> bool:
        """Lightning turns `trainer.max_time` into a Timer."""
        timers = [each for each in trainer.callbacks if isinstance(each, Timer)]  # type: ignore[attr-defined]
        is_up = any((left := each.time_remaining()) is not None and left <= 0 for each in timers)
        return bool(self.cluster.all_reduce_max([is_up])[0])

    def _is_best(self) -> bool:
        progress = self.progress
        return progress.best_step == progress.step and progress.best_metrics is progress.metrics

    def after_training(self, trainer: Trainer) -> bool:
        """A callback may have ended the run between two validations, or have changed the weights at its end."""
        has_changed = self.cluster.all_reduce_max([self._weights_checksum() != self._scored_weights])[0]
        if has_changed or self.progress.validated_step != self.progress.step:
            return True
        if self._stops_early(trainer) and self.progress.stopped_early_of is None:
            self.after_validation(trainer)
        return False

    def on_exception(self, trainer: Trainer, _task: LightningModule, error: BaseException) -> None:
        """A bad file or a failed validation leaves the weights sound. Saving needs every rank, though."""
        is_harmless = isinstance(error, DataError) or (trainer.validating and isinstance(error, Exception))
        is_sound = is_harmless and not (self._has_diverged or int(self._bad_steps))
        if is_sound and self.cluster.world_size == 1 and self.progress.step > self._saved_step:
            with contextlib.suppress(Exception):  # a second failure must not hide the first
                self._save(trainer, self._is_best())
                log.info("Saved step %d, so the run can go on from there.", self.progress.step)

    def _weights_checksum(self) -> float:
        return float(sum(local_part(each).detach().double().abs().sum() for each in self.task.parameters()))

    def _save_and_stop(self, trainer: Trainer, signal_number: int) -> None:
        self._save(trainer)
        self._stop(signal_number)

    def _stop(self, signal_number: int) -> None:
        # All ranks wait for the copy, as launchers kill the others once one has ended.
        if self.settings.checkpoint.copy_to:
            self.cluster.share(self.copier.copy if self.copier else lambda: None)
        raise Interrupted(signal_number)

    def _save(self, trainer: Trainer, is_best: bool = False) -> None:
        step = self.progress.step
        copies = [files.BEST] if is_best else []
        keep_every = self.plan.timing.keep_every
        if keep_every and step and step % keep_every == 0:
            copies.append(files.numbered(step))
        self.progress.seconds_per_step = self.clock.median_seconds() or self.progress.seconds_per_step
        self.reporter.reduce_sums()
        trainer.save_checkpoint(self.plan.run_dir / "checkpoints" / files.LAST, False, storage_options=copies)
        if self.copier is not None:
            self.copier.request()
        self._saved_step = step
        self._saved_at = time.monotonic()
        self.clock.restart()

    def on_save_checkpoint(self, trainer: Trainer, _task: LightningModule, contents: dict[str, Any]) -> None:
        checkpoint = Checkpoint(contents)
        for owner, state in checkpoint.callback_states.items():
            files.check_readable(state, owner)
        checkpoint.store_progress(dataclasses.asdict(self.progress) | {"step": trainer.global_step})
