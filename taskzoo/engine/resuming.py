"""What a resumed run checks before it changes anything in its folder."""

import logging
import math
import shutil
from collections.abc import Mapping
from fnmatch import fnmatchcase

from pytorch_lightning.loggers.logger import DummyLogger

from taskzoo.core.checkpoint import Checkpoint
from taskzoo.core.scoring import Scores
from taskzoo.core.task.optional import lead_metric_of
from taskzoo.core.weights import load_exactly
from taskzoo.engine.callbacks.monitors import check_monitors, watches_other_metrics
from taskzoo.engine.callbacks.restorer import ChangedScores
from taskzoo.engine.checkpoint import files
from taskzoo.engine.config.resume import Change
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.preparation import Prepared
from taskzoo.engine.run import console
from taskzoo.engine.run.progress import RunProgress
from taskzoo.engine.trainer import inference_trainer
from taskzoo.errors import UserError
from taskzoo.io.files import atomic_write

log = logging.getLogger(__name__)

#: Keys that say where and how a run is carried out. Its outcome would have been the same with other values.
INCIDENTAL_KEYS = (
    "activation_checkpointing",
    "checkpoint.copy_to",
    "checkpoint.every*",
    "compile",
    "data.num_workers",
    "data.val_batch_size",
    "kernels",
    "limits*",
    "logger*",
    "strategy*",
    "trainer.accelerator",
    "trainer.devices",
    "trainer.enable_*",
    "trainer.log_every_n_steps",
    "trainer.max_epochs",
    "trainer.max_steps",
    "trainer.max_time*",
    "trainer.num_nodes",
    "trial_seconds",
)
#: Other hardware or another device count moves a score by less than this share of it.
SAME_SCORE = 1e-4


def refuse_idle_changes(prepared: Prepared, changes: Mapping[str, Change]) -> None:
    """A finished run trains no more, so a new value would be taken for the one that its scores came from."""
    for key, change in changes.items():
        is_only_moved = change.is_path and not prepared.data_has_changed
        if not (is_only_moved or any(fnmatchcase(key, pattern) for pattern in INCIDENTAL_KEYS)):
            raise UserError(
                f"The run in {prepared.plan.run_dir} has finished, at step {prepared.progress.step} and with "
                f"{key}={change.before}, so {key}={change.now} would train nothing. Choose a new run_dir for "
                "the new value, or raise trainer.max_steps to go on with it."
            )


def review_best(prepared: Prepared, cluster: Cluster) -> ChangedScores:
    """Score `best.ckpt` again, on all ranks, and return which of its scores have changed since it was saved.

    No list of files would show every change of the validation data, of its labels or of how they are scored.
    The scores also show a misspelt monitor before it has cost any training.
    """
    progress = prepared.progress
    best = _saved_best(prepared)
    if best is None and not watches_other_metrics(prepared.settings, prepared.plan):
        return ChangedScores()
    scores = _score(prepared, cluster, best)
    if best is None:
        return ChangedScores()
    # After a kill between the two files, `best.ckpt` is ahead of the checkpoint that the run goes on from.
    before = progress if best.step == progress.best_step else RunProgress(**best.progress)
    changed = _changes(prepared, scores, before)
    monitor = prepared.plan.monitor.metric
    if changed.includes(monitor):
        what = "The validation data, or how it is scored," if changed.all else f"How {monitor} is scored"
        _set_aside(best, prepared, cluster, scores, before, what)
    elif changed.metrics:
        log.info(
            "Scored otherwise than before, so compared only from here on: %s.", ", ".join(changed.metrics)
        )
    same = {
        name: before.best_metrics[name]
        for name in scores.metrics
        if name in before.best_metrics and not changed.includes(name)
    }
    if same.keys() != scores.metrics.keys():
        progress.restart_best(best.step, scores.metrics | same, kept=same)
    return changed


def _changes(prepared: Prepared, scores: Scores, before: RunProgress) -> ChangedScores:
    """A metric that the run did not have is no change: nothing was compared by it."""

    def has_changed(name: str) -> bool:
        now, then = scores.metrics[name], before.best_metrics[name]
        is_same = math.isclose(now, then, rel_tol=SAME_SCORE) or (math.isnan(now) and math.isnan(then))
        return not is_same or scores.definitions.get(name) != before.definitions.get(name)

    moved = tuple(name for name in scores.metrics if name in before.best_metrics and has_changed(name))
    plan = prepared.plan
    # Other data moves all of these. A new definition of one score leaves the others.
    telling = {"loss", plan.monitor.metric, lead_metric_of(prepared.task, plan.task.arguments)}
    return ChangedScores(moved, len(scores.rows) != before.samples or telling <= set(moved))


def _set_aside(
    best: Checkpoint, prepared: Prepared, cluster: Cluster, scores: Scores, before: RunProgress, what: str
) -> None:
    """Keep a copy of the best checkpoint, which later steps may replace on other terms, and say so."""
    kept = best.path.with_name(f"best_until_{prepared.progress.step:08d}.ckpt")
    if cluster.rank == 0:
        with atomic_write(kept) as temporary:
            shutil.copyfile(best.path, temporary)
    metric = prepared.plan.monitor.metric
    log.warning(
        "%s has changed. Step %d, the best so far, now has %s %s on %d "
        "samples, where it had %s on %d. Later steps are compared with its new scores; %s keeps it.",
        what,
        best.step,
        metric,
        console.number(scores.metrics[metric]),
        len(scores.rows),
        console.number(before.best_metrics.get(metric, "none")),
        before.samples,
        kept.name,
    )


def _saved_best(prepared: Prepared) -> Checkpoint | None:
    if prepared.progress.best_step is None:
        return None
    try:
        return files.read_checkpoint(prepared.plan.run_dir / "checkpoints" / files.BEST, verify=True)
    except UserError as problem:
        log.warning("%s The best checkpoint is chosen anew, among the steps to come.", problem)
        prepared.progress.restart_best(None, {})
        return None


def _score(prepared: Prepared, cluster: Cluster, weights: Checkpoint | None) -> Scores:
    """Validate with these weights, or with the task's own, and leave the task as it was."""
    task = prepared.task
    resumed = prepared.checkpoint
    assert resumed is not None
    if weights is not None:
        log.info("Scoring %s again, to see that its scores still hold.", weights.path.name)
        load_exactly(task, weights.state, weights.path)
    # A user's task may call its logger while it validates.
    trainer = inference_trainer(prepared.settings, cluster, [], [DummyLogger()])
    trainer.validate(task, datamodule=prepared.data, verbose=False)
    scores = task.scores
    assert scores is not None
    check_monitors(task, prepared.plan.monitor, prepared.callbacks, list(trainer.callback_metrics))
    load_exactly(task, resumed.state, resumed.path)
    task.on_load_checkpoint(resumed.contents)
    task.baseline_state = prepared.plan.baseline
    task.scores = None
    return scores
