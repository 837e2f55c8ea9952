"""The `eval` command."""

import logging
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer

from taskzoo.core.scoring import Scores
from taskzoo.engine import build, console, hardware
from taskzoo.engine.build import AnyData
from taskzoo.engine.callbacks.reporter import save_previews
from taskzoo.engine.cluster import Cluster
from taskzoo.engine.config.checks import check_config
from taskzoo.engine.config.nested import Config
from taskzoo.engine.config.request import Request
from taskzoo.engine.dashboards.base import guarded
from taskzoo.engine.dashboards.wandb import WandbDashboard
from taskzoo.engine.failures import Interrupted, explain
from taskzoo.engine.run_folder import RunFolder, claimed_folder
from taskzoo.engine.strategies.choose import make_trainer
from taskzoo.engine.weights import Weights
from taskzoo.errors import UserError
from taskzoo.io.text import write_csv

log = logging.getLogger(__name__)

UNNAMED = ""  # the set under data.root


class _ShowProgress(Callback):
    def on_validation_start(self, trainer: Trainer, _task: Any) -> None:
        self.bar = console.Progress(int(trainer.num_val_batches[0]), "batch", shown=trainer.is_global_zero)

    def on_validation_batch_end(self, *_: Any) -> None:
        self.bar.advance()

    def on_validation_end(self, *_: Any) -> None:
        self.bar.close()


def evaluate(request: Request, config: Config, weights: Weights | None) -> None:
    check_config(config, "eval")
    weights = build.check_runnable(weights)
    if config["log_to_run"] and not weights.logger.get("id"):
        raise UserError(
            f"log_to_run: {weights.path} does not come from a run with logger=wandb. Leave the key out."
        )
    with Cluster(config, request) as cluster:
        config["precision"] = hardware.choose_precision(
            config["precision"], cluster.accelerator, training=False
        )
        task = build.load_for_inference(config, weights)
        task.inference_dtype = hardware.DTYPES[config["precision"]]
        sets = _prepared_sets(config, weights)
        task.load_for("validate")
        folder = cluster.share(lambda: _open_folder(config, weights, sets, cluster))
        result: dict[str, Any] = {
            "task": config["task"]["name"],
            "step": weights.step,
            "weights": str(weights.path),
        }
        scores: dict[str, Scores] = {}
        try:
            trainer = make_trainer(config, cluster, [_ShowProgress()])
            for name, (data, _) in sets.items():
                data.skip_log = folder / "skipped.txt"
                trainer.validate(task, datamodule=data, verbose=False)
                assert task.scores is not None
                scores[name] = task.scores
        except BaseException as error:
            if cluster.rank == 0:
                status = "interrupted" if isinstance(error, Interrupted) else "failed"
                RunFolder(folder).write("result.json", {"status": status, **result, "error": explain(error)})
            raise
        if cluster.rank == 0:
            _write_outputs(RunFolder(folder), result, sets, scores)
            _print_scores(scores, task.baseline_name, folder)
            if config["log_to_run"]:
                _add_to_training_run(weights, scores, folder, config)


def _prepared_sets(config: Config, weights: Weights) -> dict[str, tuple[AnyData, str]]:
    """Return each set's DataModule, with the split that it scores in words."""
    no_other_place = {key: None for key in config["data"] if key.endswith("root")}
    changes: dict[str, Config] = {
        name: no_other_place | {"root": root} for name, root in config["sets"].items()
    }
    if not changes or config["data"]["root"]:
        changes = {UNNAMED: {}} | changes
    sets = {}
    for name, change in changes.items():
        data = build.build_data(config, **change)
        sets[name] = data, data.prepare_scoring(weights.split)
    return sets


def _open_folder(
    config: Config, weights: Weights, sets: dict[str, tuple[AnyData, str]], cluster: Cluster
) -> Path:
    with claimed_folder(config, resuming=False, suffix="_eval") as folder:
        folder.write("config.yaml", config | {"run_dir": str(folder.path)})
    scored = [
        f"{name or data.root or data.val_root or data.test_root or 'bundled or built-in data'}: "
        f"{words}, {len(data.items['val']):,} samples"
        for name, (data, words) in sets.items()
    ]
    parts = [f"task {config['task']['name']}", str(weights.path), *scored, cluster.in_words()]
    console.announce(" | ".join([*parts, f"precision {config['precision']}"]))
    return folder.path


def _write_outputs(
    folder: RunFolder, result: dict[str, Any], sets: dict[str, tuple[AnyData, str]], scores: dict[str, Scores]
) -> None:
    results = {
        name: {
            "split": sets[name][1],
            "samples": len(each.rows),
            "skipped": len(sets[name][0].items["val"]) - len(each.rows) + len(sets[name][0].problems)
            if sets[name][0].on_error == "skip"
            else 0,
            "metrics": each.metrics,
            "baseline": each.baseline,
        }
        for name, each in scores.items()
    }
    named = {name: each for name, each in results.items() if name != UNNAMED}
    first = next(iter(results.values()))
    folder.write(
        "result.json", {"status": "finished", **result, **first} | ({"sets": named} if named else {})
    )
    rows = [({"set": name} if named else {}) | row for name, each in scores.items() for row in each.rows]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    write_csv(folder.path / "samples.csv", columns, [[row.get(key, "") for key in columns] for row in rows])
    for name, each in scores.items():
        save_previews(each.previews, folder.previews, f"_{name}" if name else "")


def _print_scores(scores: dict[str, Scores], baseline_name: str, folder: Path) -> None:
    columns: dict[str, dict[str, float]] = {}
    for name, each in scores.items():
        columns |= {f"{name} model".strip(): each.metrics, f"{name} {baseline_name}".strip(): each.baseline}
    log.info("\n%s\n\nScores: %s", console.score_table(columns), folder / "result.json")


def _add_to_training_run(weights: Weights, scores: dict[str, Scores], folder: Path, config: Config) -> None:
    training_folder = weights.path.parent.parent
    dashboard = guarded(
        WandbDashboard(**{key: weights.logger[key] for key in ("project", "entity", "name", "id")})
    )
    dashboard.start(training_folder if (training_folder / "wandb").is_dir() else folder, None)
    unnamed = Path(config["data"]["root"] or "data").name
    dashboard.summary(
        {
            f"test/{name or unnamed}/{key}": value
            for name, each in scores.items()
            for key, value in each.metrics.items()
        }
    )
    dashboard.finish(0)
