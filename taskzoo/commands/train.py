"""The `train` command."""

import contextlib
import logging
import shlex
from dataclasses import asdict, replace
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.callbacks import StochasticWeightAveraging
from pytorch_lightning.loggers import Logger

from taskzoo.commands.repeats import REPEAT_KEYS
from taskzoo.core.signals import in_background
from taskzoo.engine import optimization, preparation, resuming
from taskzoo.engine.callbacks.averaging import AveragingEnd
from taskzoo.engine.callbacks.clock import StepClock
from taskzoo.engine.callbacks.monitors import watches_other_metrics
from taskzoo.engine.callbacks.reporter import Reporter
from taskzoo.engine.callbacks.restorer import ChangedScores, Restorer
from taskzoo.engine.callbacks.supervisor import Supervisor
from taskzoo.engine.checkpoint import files
from taskzoo.engine.config.nested import Config, select
from taskzoo.engine.config.request import COPY_KEY
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.configure import Invocation, named_copy
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.distributed.listing import share_listing
from taskzoo.engine.distributed.strategies import always_connects
from taskzoo.engine.fast import paths, trial
from taskzoo.engine.fast.batch_size import fitted, out_of_memory
from taskzoo.engine.loggers import chosen
from taskzoo.engine.loggers.metrics_file import MetricsFile
from taskzoo.engine.plan import Plan, recorded_config
from taskzoo.engine.preparation import Prepared
from taskzoo.engine.run import console, offsite
from taskzoo.engine.run.failures import Interrupted, explain, is_out_of_memory
from taskzoo.engine.run.folder import RunFolder, claimed_folder, environment
from taskzoo.engine.run.history import History, plot_curves
from taskzoo.engine.run.local_data import with_local_data
from taskzoo.engine.run.sample_table import SAMPLES_FILE, describe_scoring, with_sources, write_samples
from taskzoo.engine.trainer import training_trainer
from taskzoo.errors import UserError
from taskzoo.io import mirrors

log = logging.getLogger(__name__)


def train(invocation: Invocation) -> None:
    with Cluster(invocation.settings, invocation.request, always_connects(invocation.settings)) as cluster:
        opened: list[TrainingRun] = []
        # The other nodes copy a URL's data while rank zero does.
        if cluster.rank and cluster.rank % cluster.per_node == 0:
            in_background(lambda: with_local_data(invocation.settings.data))

        def open_run() -> tuple[Settings, Plan, bool]:
            opened.append(run := _decide(invocation, cluster))
            run.open(invocation)
            return run.settings, run.plan, run.is_done

        try:
            settings, plan, is_done = cluster.share(open_run)
            listing = share_listing(cluster, opened[0].prepared.data if opened else None)
            invocation = replace(invocation, settings=settings)
            with invocation.hydra_runtime():
                run = (
                    opened[0]
                    if opened
                    else TrainingRun(preparation.follow(invocation, plan, listing), cluster)
                )
                cluster.wait_for_all()  # a rank may have had to list the data for itself
                if not is_done:
                    run.fit()
        except BaseException as error:
            for run in opened:
                run.close(error)
            raise
        for run in opened:
            run.close(None)


def _decide(invocation: Invocation, cluster: Cluster) -> "TrainingRun":
    settings = invocation.settings
    is_resuming = invocation.request.values.get("resume") is not None
    advice = ", or continue that run with resume=auto"
    with claimed_folder(settings.run_dir, settings.task.name, is_resuming, advice=advice) as folder:
        invocation = invocation.in_folder(folder.path)
        copier = _copier(invocation, folder, is_resuming)
        with invocation.hydra_runtime():
            prepared = paths.checked(preparation.decide(invocation, cluster, folder), cluster)
            prepared = fitted(prepared, cluster, invocation.request)
        if copier is not None:
            copier.claim()
        return TrainingRun(prepared, cluster, copier)


def _copier(invocation: Invocation, folder: RunFolder, is_resuming: bool) -> offsite.Copier | None:
    if (url := invocation.settings.checkpoint.copy_to) is None:
        return None
    # A run folder may be a stranger's, or a second copy of one's own.
    is_only_saved = folder.holds_run() and url != named_copy(invocation.request)
    if is_only_saved and not offsite.has_copied(folder.path, url):
        raise UserError(
            f"The run in {folder.path} was copied to {url}, and a saved file may not say where files are sent. "
            f"Type {shlex.quote(f'{COPY_KEY}={url}')} to go on with that, or {COPY_KEY}=null."
        )
    return offsite.Copier(folder.path, url, is_resuming)


class TrainingRun:
    """One rank's part in a run. Only rank zero opens and closes it."""

    def __init__(self, prepared: Prepared, cluster: Cluster, copier: offsite.Copier | None = None) -> None:
        self.prepared = prepared
        self.cluster = cluster
        self.copier = copier
        self.settings = prepared.settings
        self.plan = prepared.plan
        self.progress = prepared.progress
        if self.progress.baseline and not self.progress.baselines:
            self.progress.baselines = {prepared.task.baseline_name: self.progress.baseline}
        self.folder = RunFolder(self.plan.run_dir)
        self.history: History | None = None
        self.reporter: Reporter | None = None
        self.overrides: tuple[str, ...] = ()
        self.is_done = False
        self.changed_scores = ChangedScores()
        self.untried: list[paths.FastPath] = []

    def open(self, invocation: Invocation) -> None:
        """Say what will run. A finished run's record stays as it is."""
        step = self.progress.step
        self.overrides = invocation.overrides
        self.is_done = self._has_finished()
        self.untried = [] if self.is_done else trial.candidates(self.prepared, self.cluster)
        if self.is_done:
            resuming.refuse_idle_changes(self.prepared, invocation.changes)
        elif self.prepared.checkpoint is None:
            self._record()
        headline = (
            f"{preparation.headline(self.prepared, self.cluster)} | {self.plan.timing.max_steps:,} steps"
        )
        console.announce(headline, copy_to=self.folder.path / "train.log")
        if self.is_done:
            log.info("This run has finished, at step %d. Raise trainer.max_steps to go on.", step)
        elif self.prepared.checkpoint is not None:
            log.info("Resuming %s at step %d.", self.folder.path, step)
            for key, change in invocation.changes.items():
                log.info("From here on %s=%s, which was %s.", key, change.now, change.before)
        if self.untried:
            self.plan = trial.run_trial(invocation, self.prepared, self.cluster, self.untried)
            self.prepared = replace(self.prepared, plan=self.plan)
            self.untried = []

    def _record(self) -> None:
        """Write down what is about to run."""
        folder = self.folder
        cluster = self.cluster
        data = self.prepared.data
        folder.write("overrides.yaml", list(self.overrides))
        folder.write(
            "split.json", data.split_record() | {"skipped": data.problems, "urls": mirrors.versions()}
        )
        devices = {
            "accelerator": cluster.accelerator,
            "devices": cluster.per_node,
            "nodes": cluster.nodes,
        }
        folder.write("env.json", environment(devices | {"batch": asdict(self.plan.batching)}))
        folder.write("config.yaml", self._recorded_config())  # last, as it marks the folder as resumable
        for name in ("result.json", SAMPLES_FILE):  # a killed run must not look finished
            (folder.path / name).unlink(missing_ok=True)
        is_resumed = self.prepared.checkpoint is not None
        self.history = History(folder.path / "metrics.csv", self.progress.step if is_resumed else -1)
        cluster.on_lost_rank = lambda: self._write_result("failed", "A rank ended unexpectedly.")
        if self.copier is not None:
            self.copier.request()

    def _recorded_config(self) -> Config:
        config = recorded_config(self.settings, self.plan)
        config["trainer"] |= {"devices": self.cluster.asked_devices, "num_nodes": self.cluster.nodes}
        config |= {path.key: "auto" for path in self.untried}  # for a run that is stopped during its trial
        undecided = [key for key, value in config["data"].items() if value == "auto"]
        record = self.prepared.data.split_record()  # which says what the data has made of such keys
        config["data"] |= {key: record[key] for key in undecided if key in record}
        return config

    def _amend_plan(self, **changes: Any) -> None:
        """Record what has turned out otherwise than it was planned."""
        self.plan = replace(self.plan, **changes)
        if self.cluster.rank == 0:
            self.folder.write("config.yaml", self._recorded_config())

    def _has_finished(self) -> bool:
        max_steps = self.plan.timing.max_steps
        if self._validates_first():
            return False
        # After its last checkpoint a run still calls the callbacks' last hooks, and only then writes this.
        has_ended = self.folder.status() == "finished"
        return self.progress.stopped_early_of == max_steps or (self.progress.step == max_steps and has_ended)

    def _validates_first(self) -> bool:
        """When fine-tuning, where a stop came between a step and its validation, and for scores that compare."""
        settings = self.settings
        if self.changed_scores.all:
            return True
        if self.progress.validated_step == self.progress.step:
            return False
        if self.progress.step > 0:
            return self.plan.timing.validates_at(self.progress.step)
        is_asked_for = (
            settings.weights or settings.trainer.num_sanity_val_steps or self.plan.timing.max_steps == 0
        )
        return bool(is_asked_for) or watches_other_metrics(settings, self.plan)

    def fit(self) -> None:
        prepared = self.prepared
        task = prepared.task
        plan = self.plan
        if prepared.checkpoint is not None:
            self.changed_scores = resuming.review_best(prepared, self.cluster)
            if self.cluster.rank == 0:
                self._record()
        clock = StepClock()
        self.reporter = Reporter(task, plan, self.settings.trainer, clock, self.progress)
        supervisor = Supervisor(
            task, self.settings, plan, self.cluster, self.progress, self.reporter, self.copier
        )
        callbacks = [*self._first_callbacks(), clock, *self._users_callbacks(), self.reporter, supervisor]
        loggers = self._start_loggers()
        wandb = chosen.wandb_among(self.plan.loggers)
        run_facts = {
            "data": self.settings.data.as_part(),
            "run_dir": str(plan.run_dir),
            "logger": {key: wandb.get(key) for key in ("project", "entity", "name", "id")} if wandb else {},
            "recipe": optimization.recipe(self.settings),
        }
        trainer = training_trainer(
            prepared,
            self.cluster,
            supervisor,
            callbacks,
            loggers,
            self._validates_first(),
            lambda: self._amend_plan(compile=False),
            run_facts,
        )
        try:
            trainer.fit(task, datamodule=prepared.data)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise out_of_memory(self.plan, task.training) from error
            raise

    def _start_loggers(self) -> list[Logger]:
        loggers = [*self.prepared.loggers, MetricsFile(self.plan.run_dir, self.history)]
        if self.cluster.rank == 0:
            chosen.log_config(loggers, self._recorded_config())
            # W&B may have given the run another id or project, as its sweeps do.
            self._amend_plan(loggers=chosen.as_started(self.plan.loggers, self.prepared.loggers))
        return loggers

    def _first_callbacks(self) -> list[Callback]:
        if (checkpoint := self.prepared.checkpoint) is None:
            return []
        recipe = optimization.recipe(self.settings)
        return [Restorer(checkpoint, recipe, self.plan.timing.steps_per_epoch, self.changed_scores)]

    def _users_callbacks(self) -> list[Callback]:
        callbacks = self.prepared.callbacks
        averaging = [each for each in callbacks if isinstance(each, StochasticWeightAveraging)]
        return [*callbacks, *(AveragingEnd(each, self.plan.timing.steps_per_epoch) for each in averaging)]

    def _write_result(self, status: str, error: str | None = None) -> None:
        result = self.progress.result(status, self.settings.task.name)
        result["monitor"] = asdict(self.plan.monitor)
        # For `compare`, since `config.yaml` does not resolve a seed from the environment.
        result["repeat"] = {key: select(self.settings.as_config(), key) for key in REPEAT_KEYS}
        result["already_trained"] = self.prepared.data.already_trained
        result["skipped"] = len(self.prepared.data.skipped())
        result["scoring"] = describe_scoring(
            self.prepared.task,
            self.settings.task.arguments,
            self.prepared.data.listing.val_fingerprint,
            self.progress,
        )
        self.folder.write("result.json", result | ({"error": error} if error else {}))

    def _write_samples(self) -> None:
        scores = self.prepared.task.scores
        if scores and scores.metrics == self.progress.metrics:  # not those of best.ckpt, scored on resuming
            write_samples(self.folder.path, with_sources(scores.rows, self.prepared.data.items["val"]))

    def close(self, error: BaseException | None) -> None:
        if error is not None and self.history is None:  # nothing was recorded, so an earlier result stands
            return
        is_interrupted = isinstance(error, Interrupted)
        started_loggers = self.prepared.loggers if self.reporter else []
        if self.reporter is not None:
            self.reporter.summarise(started_loggers)
        # After a failure, a second one here (the disk is full) must not hide the first.
        with contextlib.suppress(OSError) if error else contextlib.nullcontext():
            if error is None or is_interrupted:
                self._write_samples()
                self._write_result("interrupted" if is_interrupted else "finished")
            else:
                self._write_result("failed", explain(error) or repr(error))
            self._plot()
        if self.copier is not None:
            self.copier.request()  # now, as W&B may take minutes to finish
        if error is None:
            chosen.finish(started_loggers, 0, self.folder.checkpoints / files.BEST)
            self._print_outcome()
        else:
            chosen.finish(started_loggers, getattr(error, "code", 1))
        if is_interrupted:
            folder = shlex.quote(str(self.folder.path))
            log.info("Interrupted at step %d. Continue with resume=%s", self.progress.step, folder)
        if self.copier is not None and (failure := self.copier.close()):
            resume = shlex.quote(f"resume={self.folder.path}")
            message = f"{failure} The copy lacks the run's end, which is only here. {resume} copies it again."
            if error is None:
                raise UserError(message)
            log.error("%s", message)

    def _plot(self) -> None:
        if self.history is None or self.reporter is None:
            return
        metrics = [f"val/{name}" for name in self.progress.metrics if not name.startswith("loss_")][:3]
        keys = [
            f"val/{self.plan.monitor.metric}",
            "train/loss",
            "val/loss",
            "train/lr",
            "train/grad_norm",
            *metrics,
        ]
        plot_curves(
            self.folder.path / "curves.png", {"run": self.history.rows}, keys, self.progress.baselines
        )

    def _print_outcome(self) -> None:
        progress = self.progress
        columns = {f"last (step {progress.step})": progress.metrics}
        if progress.best_step != progress.step:
            columns[f"best (step {progress.best_step})"] = progress.best_metrics
        columns |= progress.baselines
        log.info("\nValidation, on %d samples:\n%s\n", progress.samples, console.score_table(columns))
        if skipped := self.prepared.data.skipped():
            log.warning("%d bad file(s) were skipped; split.json and skipped.txt list them.", len(skipped))
        if progress.skipped_steps:
            log.warning(
                "%d of %d steps were skipped, as their loss or gradient was not finite%s.",
                progress.skipped_steps,
                progress.step,
                " (precision=16 skips some to find its loss scale)" if self.plan.precision == "16" else "",
            )
        if self.settings.weights and progress.step and progress.best_step == 0:
            log.warning(
                "No step scored better than the starting weights, so best.ckpt holds those. "
                "What this run has learnt is in last.ckpt."
            )
        log.info("Checkpoint: %s\nPreviews:   %s", self.folder.checkpoints / files.BEST, self.folder.previews)
