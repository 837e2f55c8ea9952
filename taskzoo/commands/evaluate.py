"""The `eval` command."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pytorch_lightning import Callback, LightningModule, Trainer

from taskzoo.core.data import AnyData
from taskzoo.core.items import fingerprint
from taskzoo.core.scoring import Scores
from taskzoo.core.task import AnyTask
from taskzoo.engine import build, hardware, idle
from taskzoo.engine.callbacks.reporter import save_previews
from taskzoo.engine.callbacks.users import build_callbacks, plan_callbacks
from taskzoo.engine.checkpoint.weights import Weights
from taskzoo.engine.config.layers import data_sources
from taskzoo.engine.config.settings import EvalSettings, Settings
from taskzoo.engine.configure import Invocation
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.distributed.listing import list_once
from taskzoo.engine.loggers import chosen
from taskzoo.engine.plan import plan_monitor
from taskzoo.engine.recall import split_record_of
from taskzoo.engine.run import console
from taskzoo.engine.run.failures import Interrupted, explain
from taskzoo.engine.run.folder import RunFolder, claimed_folder
from taskzoo.engine.run.sample_table import describe_scoring, with_sources, write_samples
from taskzoo.engine.trainer import inference_trainer
from taskzoo.errors import UserError

log = logging.getLogger(__name__)

UNNAMED = ""  # the set under data.root


class ScoredSet(NamedTuple):
    data: AnyData
    split: str  # which of its samples are scored, in words


class _ShowProgress(Callback):
    def on_validation_start(self, trainer: Trainer, _task: LightningModule) -> None:
        self.bar = console.Progress(int(trainer.num_val_batches[0]), "batch", shown=trainer.is_global_zero)

    def on_validation_batch_end(self, *_: Any) -> None:
        self.bar.advance()

    def on_validation_end(self, *_: Any) -> None:
        self.bar.close()


def evaluate(invocation: Invocation[EvalSettings]) -> None:
    settings = invocation.settings
    weights = build.check_runnable(invocation.weights)
    if settings.log_to_run and not weights.description.logger.get("id"):
        raise UserError(
            f"log_to_run: {weights.path} does not come from a run with logger=wandb. Leave the key out."
        )
    with Cluster(settings, invocation.request) as cluster:
        precision = hardware.choose_precision(settings.precision, cluster.accelerator, training=False)
        task = build.load_for_inference(settings, weights)
        task.inference_dtype = hardware.DTYPES[precision]
        sets = _prepared_sets(settings, weights, cluster)
        task.load_for("validate")
        idle.check_inference(settings, task, *(data for data, _ in sets.values()))
        callbacks = build_callbacks(plan_callbacks(settings.callbacks, plan_monitor(settings)))
        folder = cluster.share(lambda: _open_folder(settings, precision, weights, sets, cluster))
        # The default logger is for training runs: a score is logged only where that was asked for.
        asked = invocation.in_folder(folder).settings.logger if "logger" in invocation.request.values else ()
        loggers = chosen.build_loggers(chosen.plan_loggers(asked, folder, settings), folder, settings)
        result: dict[str, Any] = {
            "task": settings.task.name,
            "step": weights.description.step,
            "weights": str(weights.path),
        }
        scores: dict[str, Scores] = {}
        fits_baseline = task.validator.needs_baseline_fit
        try:
            trainer = inference_trainer(
                settings, cluster, [_ShowProgress(), *callbacks], loggers, default_root_dir=folder
            )
            for name, (data, _) in sets.items():
                data.skip_log = folder / "skipped.txt"
                task.baseline_state = weights.baseline  # not one that was fitted for the set before
                if fits_baseline:
                    log.info("The baseline is fitted on %s, as the weights hold none.", _fitted_on(data))
                (logged,) = trainer.validate(task, datamodule=data, verbose=False)
                assert task.scores is not None
                # What the task or a callback has logged by itself follows the scores.
                own = {key.removeprefix("val/"): value for key, value in logged.items()}
                scores[name] = replace(task.scores, metrics=task.scores.metrics | own | task.scores.metrics)
        except BaseException as error:
            if cluster.rank == 0:
                status = "interrupted" if isinstance(error, Interrupted) else "failed"
                RunFolder(folder).write("result.json", {"status": status, **result, "error": explain(error)})
                chosen.finish(loggers, getattr(error, "code", 1))
            raise
        if cluster.rank == 0:
            _write_outputs(
                RunFolder(folder), task, settings.task.arguments, result, sets, scores, fits_baseline
            )
            _print_scores(scores, folder)
            chosen.finish(loggers, 0)
            if settings.log_to_run:
                _add_to_training_run(weights, scores, folder, settings)


def _prepared_sets(settings: EvalSettings, weights: Weights, cluster: Cluster) -> dict[str, ScoredSet]:
    no_other_place = {
        name: None for name in data_sources(settings.data) if name in settings.data.path_arguments()
    }
    changes = {name: no_other_place | {"root": str(root)} for name, root in settings.sets.items()}
    if not changes or settings.data.get("root"):
        changes = {UNNAMED: {}} | changes
    record = cluster.share(lambda: split_record_of(weights, settings))
    sets = {}
    for name, change in changes.items():
        data = build.build_data(settings, **change)
        sets[name] = ScoredSet(data, list_once(cluster, data, partial(data.prepare_scoring, record)))
    return sets


def _fitted_on(data: AnyData) -> str:
    return "the data's training part" if data.items.get("train") else "the scored samples"


def _open_folder(
    settings: Settings,
    precision: str,
    weights: Weights,
    sets: dict[str, ScoredSet],
    cluster: Cluster,
) -> Path:
    with claimed_folder(settings.run_dir, settings.task.name, suffix="_eval") as folder:
        config = settings.as_config() | {"run_dir": str(folder.path), "precision": precision}
        folder.write("config.yaml", settings.as_record(config))
    scored = [
        f"{name or data.root or data.val_root or data.test_root or 'bundled or built-in data'}: "
        f"{words}, {len(data.items['val']):,} samples"
        for name, (data, words) in sets.items()
    ]
    parts = [f"task {settings.task.name}", str(weights.path), *scored, cluster.in_words()]
    console.announce(" | ".join([*parts, f"precision {precision}"]))
    return folder.path


def _write_outputs(
    folder: RunFolder,
    task: AnyTask,
    arguments: Mapping[str, Any],
    result: dict[str, Any],
    sets: dict[str, ScoredSet],
    scores: dict[str, Scores],
    fits_baseline: bool,
) -> None:
    results = {}
    for name, each in scores.items():
        data, split = sets[name]
        items = data.items["val"]
        results[name] = {
            "split": split,
            "samples": len(each.rows),
            "skipped": len(items) - len(each.rows) + len(data.problems) if data.on_error == "skip" else 0,
            "already_trained": data.already_trained,
            "metrics": each.metrics,
            "baseline": each.baseline,
            "baselines": each.baselines,
            **({"baseline_fitted_on": _fitted_on(data)} if fits_baseline else {}),
            "scoring": describe_scoring(task, arguments, fingerprint(items), each),
        }
    named = {name: each for name, each in results.items() if name != UNNAMED}
    first = next(iter(results.values()))
    folder.write(
        "result.json", {"status": "finished", **result, **first} | ({"sets": named} if named else {})
    )
    rows = [
        {"set": name, **row} if named else row
        for name, each in scores.items()
        for row in with_sources(each.rows, sets[name].data.items["val"])
    ]
    write_samples(folder.path, rows)
    for name, each in scores.items():
        pictures = each.previews | task.summary_pictures(each.rows)
        save_previews(pictures, folder.previews, f"_{name}" if name else "")


def _print_scores(scores: dict[str, Scores], folder: Path) -> None:
    columns: dict[str, dict[str, float]] = {}
    for name, each in scores.items():
        answers = {"model": each.metrics, **each.baselines}
        columns |= {f"{name} {title}".strip(): values for title, values in answers.items()}
    log.info("\n%s\n\nScores: %s", console.score_table(columns), folder / "result.json")


def _add_to_training_run(
    weights: Weights, scores: dict[str, Scores], folder: Path, settings: Settings
) -> None:
    training_folder = weights.path.parent.parent
    save_dir = training_folder if (training_folder / "wandb").is_dir() else folder
    metrics = {name: each.metrics for name, each in scores.items()}
    chosen.add_test_scores(weights.description.logger, save_dir, metrics, settings)
