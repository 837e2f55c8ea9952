"""The `train` command."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback

from taskzoo.engine import checkpoints, console, preparation
from taskzoo.engine.callbacks.clock import StepClock
from taskzoo.engine.callbacks.reporter import Reporter
from taskzoo.engine.callbacks.supervisor import Supervisor
from taskzoo.engine.cluster import Cluster
from taskzoo.engine.config.checks import check_config
from taskzoo.engine.config.classes import construct
from taskzoo.engine.config.nested import Config
from taskzoo.engine.config.request import Request
from taskzoo.engine.dashboards.base import Dashboard, guarded
from taskzoo.engine.failures import Interrupted, explain
from taskzoo.engine.history import History, plot_curves
from taskzoo.engine.preparation import Built, Decisions
from taskzoo.engine.run_folder import RunFolder, claimed_folder, environment
from taskzoo.engine.strategies.choose import training_trainer
from taskzoo.engine.weights import Weights, describe

log = logging.getLogger(__name__)


def train(request: Request, config: Config, weights: Weights | None, overrides: list[str]) -> None:
    check_config(config, "train")
    with Cluster(config, request, always_connect=config["strategy"]["name"] != "auto") as cluster:
        run = TrainingRun(request, cluster)
        try:
            decisions = cluster.share(lambda: run.open(config, weights, overrides))
            if cluster.rank:
                run.adopt(decisions, preparation.follow(decisions, cluster, weights, request))
            run.fit()
        except BaseException as error:
            run.close(error)
            raise
        run.close(None)


class TrainingRun:
    """One rank's part in a run. Only rank zero has a `folder` and a `history`."""

    def __init__(self, request: Request, cluster: Cluster) -> None:
        self.request, self.cluster = request, cluster
        self.folder: RunFolder | None = None
        self.history: History | None = None
        self.reporter: Reporter | None = None
        self.dashboard = Dashboard()

    def open(self, config: Config, weights: Weights | None, overrides: list[str]) -> Decisions:
        """On rank zero: claim the folder, make every decision, and record them there."""
        resuming = self.request.values.get("resume") is not None
        with claimed_folder(config, resuming, advice=", or continue that run with resume=auto") as folder:
            construct("logger", config["logger"])
            decisions, built = preparation.decide(config, self.cluster, folder, weights, self.request)
        self.adopt(decisions, built)
        self.folder, cluster = folder, self.cluster
        folder.write("overrides.yaml", overrides)
        folder.write("split.json", built.data.split_record() | {"skipped": built.data.problems})
        devices = {
            "accelerator": cluster.accelerator,
            "devices": len(cluster.devices),
            "nodes": cluster.nodes,
        }
        folder.write("env.json", environment(devices | {"batch": vars(decisions.plan.batching)}))
        folder.write("config.yaml", config)  # last, as it marks the folder as resumable
        if not self._is_done():  # a killed run must not look finished
            (folder.path / "result.json").unlink(missing_ok=True)
        self.history = History(folder.path / "metrics.csv", built.progress.step if built.checkpoint else -1)
        cluster.on_lost_rank = lambda: self._write_result("failed", "A rank ended unexpectedly.")
        console.announce(
            f"{preparation.headline(decisions, built, cluster)} | {self.plan.max_steps:,} steps",
            copy_to=folder.path / "train.log",
        )
        if self._is_done():
            log.info(
                "This run has finished, at step %d. Raise trainer.max_steps to go on.", built.progress.step
            )
            return decisions
        if built.checkpoint:
            log.info("Resuming %s at step %d.", folder.path, built.progress.step)
        self.dashboard = guarded(construct("logger", config["logger"]))
        self.dashboard.start(folder.path, config)
        return decisions

    def adopt(self, decisions: Decisions, built: Built) -> None:
        self.config, self.plan, self.built = decisions.config, decisions.plan, built

    def _validates_first(self) -> bool:
        """When fine-tuning, and where a stop came between a step and its validation."""
        progress = self.built.progress
        if progress.validated_step == progress.step:
            return False
        if progress.step == 0:
            return bool(self.config["weights"]) or self.plan.max_steps == 0 or self._monitors_other_metrics()
        return self.plan.validates_at(progress.step)

    def _monitors_other_metrics(self) -> bool:
        """Only a validation shows which metrics there are, and a misspelt one must not cost any training."""
        nodes = [self.config["checkpoint"], self.config["scheduler"], *self.config["callbacks"].values()]
        named = {str(node["monitor"]).removeprefix("val/") for node in nodes if "monitor" in node}
        return not named <= {"loss", self.built.task.lead_metric}

    def _is_done(self) -> bool:
        progress = self.built.progress
        return (
            self.plan.max_steps in (progress.step, progress.stopped_early_of) and not self._validates_first()
        )

    def fit(self) -> None:
        if self._is_done():
            return
        config, plan, built, cluster = self.config, self.plan, self.built, self.cluster
        clock, log_every = StepClock(), config["trainer"]["log_every_n_steps"]
        monitor = config["checkpoint"]["monitor"]
        self.reporter = Reporter(
            plan, built.progress, clock, self.history, self.dashboard, log_every, monitor
        )
        entry = describe(config) | {"split": built.data.split_record(), "run_dir": config["run_dir"]}
        entry["logger"] = {key: value for key, value in config["logger"].items() if key != "_target_"}
        supervisor = Supervisor(config, plan, cluster, built.progress, clock, entry, built.checkpoint)
        callbacks: list[Callback] = [clock, self.reporter, *built.callbacks, supervisor]
        trainer = training_trainer(
            config, cluster, built.task, plan.batching, callbacks, plan.max_steps, self._validates_first()
        )
        trainer.fit(built.task, datamodule=built.data)

    def _write_result(self, status: str, error: str | None = None) -> None:
        assert self.folder is not None
        result = self.built.progress.result(status, self.config["task"]["name"])
        checkpoint = self.config["checkpoint"]
        result["monitor"] = {"metric": checkpoint["monitor"], "mode": checkpoint["mode"]}
        result["skipped"] = len(self.built.data.skipped())
        self.folder.write("result.json", result | ({"error": error} if error else {}))

    def close(self, error: BaseException | None) -> None:
        if self.folder is None:
            return
        progress, interrupted = self.built.progress, isinstance(error, Interrupted)
        best = self.folder.checkpoints / checkpoints.BEST
        if self.reporter is not None:
            self.reporter.summarise(self.built.task)
        # After a failure, a second one here (the disk is full) must not hide the first.
        with contextlib.suppress(OSError) if error else contextlib.nullcontext():
            if error is None or interrupted:
                self._write_result("interrupted" if interrupted else "finished")
            else:
                self._write_result("failed", explain(error) or repr(error))
            self._plot()
        exit_code: Any = 0 if error is None else getattr(error, "code", 1)
        self.dashboard.finish(exit_code, best if error is None else None)
        if interrupted:
            log.info("Interrupted at step %d. Continue with resume=%s", progress.step, self.folder.path)
        elif error is None:
            self._print_outcome(best)

    def _plot(self) -> None:
        if self.folder is None or self.history is None or self.reporter is None:
            return
        progress, monitor = self.built.progress, self.config["checkpoint"]["monitor"]
        metrics = [f"val/{name}" for name in progress.metrics if not name.startswith("loss_")][:3]
        keys = [f"val/{monitor}", "train/loss", "val/loss", "train/lr", "train/grad_norm", *metrics]
        plot_curves(self.folder.path / "curves.png", {"run": self.history.rows}, keys, progress.baseline)

    def _print_outcome(self, best: Path) -> None:
        assert self.folder is not None
        progress = self.built.progress
        columns = {f"last (step {progress.step})": progress.metrics}
        if progress.best_step != progress.step:
            columns[f"best (step {progress.best_step})"] = progress.best_metrics
        columns[self.built.task.baseline_name] = progress.baseline
        log.info("\nValidation, on %d samples:\n%s\n", progress.samples, console.score_table(columns))
        if skipped := self.built.data.skipped():
            log.warning("%d bad file(s) were skipped; split.json and skipped.txt list them.", len(skipped))
        log.info("Checkpoint: %s\nPreviews:   %s", best, self.folder.previews)
