"""Builds the loggers that `logger=` chose, and sends them what Lightning has no common call for."""

import copy
import logging
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from pytorch_lightning.loggers.logger import DummyLogger

from taskzoo.engine.config.components import Component
from taskzoo.engine.config.nested import Config
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.loggers.wandb import GuardedWandbLogger
from taskzoo.engine.loggers.wandb_identity import PLACE, identified, placed_as
from taskzoo.engine.loggers.wandb_privacy import checkpoint_to_send, in_words, restrain_client, sends_data
from taskzoo.engine.loggers.wandb_upload import wait_for_upload
from taskzoo.engine.run.sharing import alias, public_config
from taskzoo.errors import UserError
from taskzoo.io.images import read_tensor

log = logging.getLogger(__name__)


def wandb_among(loggers: Sequence[Component]) -> Component | None:
    return next((each for each in loggers if each.is_a(WandbLogger)), None)


def plan_loggers(loggers: Sequence[Component], run_dir: Path, settings: Settings) -> tuple[Component, ...]:
    """Give a W&B run its id and name now, so that a resumed run continues it."""
    return tuple(identified(each, run_dir, settings) if each.is_a(WandbLogger) else each for each in loggers)


def as_started(components: Sequence[Component], loggers: Sequence[Logger]) -> tuple[Component, ...]:
    """Return `components` with the id, project and entity that W&B gave the run. Call it on rank zero."""
    runs = [each.experiment for each in loggers if isinstance(each, WandbLogger)]
    return tuple(placed_as(each, runs) for each in components)


def build_loggers(components: Sequence[Component], run_dir: Path, settings: Settings) -> list[Logger]:
    """A logger that is given no `save_dir` writes into the run's folder."""
    loggers = []
    for component in components:
        if component.get("save_dir") is None:
            component = component.with_known({"save_dir": str(run_dir)})
        is_wandb = component.is_a(WandbLogger)
        logger = _build_wandb(component, run_dir, settings) if is_wandb else component.build(Logger)
        if isinstance(logger, CSVLogger) and Path(logger.log_dir).absolute() == run_dir:
            raise UserError(
                f"{component.key} would overwrite the run's own metrics.csv. Give it a name, such as csv."
            )
        loggers.append(logger)
    return [each for each in loggers if not isinstance(each, DummyLogger)]


def _build_wandb(component: Component, run_dir: Path, settings: Settings) -> WandbLogger:
    """Any W&B logger gets the key and the attribute `send_data`, whether or not its class has them."""
    send_data = sends_data(component, settings, run_dir)
    if component.get("log_model") and not send_data:
        raise UserError(
            f"{component.key}.log_model uploads whole checkpoints, which hold paths and file names. Allow that "
            f"with ++{component.key}.send_data=true, or use logger=wandb logger.log_checkpoint=true."
        )
    logger = component.without("send_data").with_known({"send_data": send_data}).build(WandbLogger)
    vars(logger)["send_data"] = send_data
    if isinstance(logger, GuardedWandbLogger):
        logger.to_upload = partial(checkpoint_to_send, settings, send_data)
    elif not send_data:
        restrain_client()
    return logger


def _takes_data(logger: WandbLogger) -> bool:
    return getattr(logger, "send_data", False)


def log_config(loggers: Sequence[Logger], config: Config) -> None:
    for logger in loggers:
        given = copy.deepcopy(config)
        if isinstance(logger, WandbLogger) and not isinstance(logger, GuardedWandbLogger):  # ours sees to it
            log.info(in_words(_takes_data(logger)))
            given = given if _takes_data(logger) else public_config(given)
        logger.log_hyperparams(given)


def _guard(logger: Logger, action: str) -> AbstractContextManager[None]:
    return logger.guarded(action) if isinstance(logger, GuardedWandbLogger) else nullcontext()


def log_pictures(loggers: Sequence[Logger], files: Mapping[str, Path], step: int) -> None:
    for logger in loggers:
        for key, file in files.items():
            if isinstance(logger, WandbLogger) and _takes_data(logger):
                import wandb

                logger.log_metrics({key: wandb.Image(str(file))}, step)  # type: ignore[dict-item]
            elif isinstance(logger, TensorBoardLogger):
                logger.experiment.add_image(key, read_tensor(file), step)


def log_table(loggers: Sequence[Logger], key: str, rows: Sequence[Mapping[str, Any]], step: int) -> None:
    """For the end of a run. Sending a table waits for the server, so our own logger leaves it to `finish`."""
    for logger in loggers:
        if isinstance(logger, WandbLogger) and _takes_data(logger) and rows:
            columns = list(rows[0])
            cells = [[row.get(column) for column in columns] for row in rows]
            send = partial(logger.log_table, key, columns, cells, step=step)
            if isinstance(logger, GuardedWandbLogger):
                logger.last_uploads.append(send)
            else:
                send()


def log_summary(loggers: Sequence[Logger], values: Mapping[str, float]) -> None:
    for logger in loggers:
        if isinstance(logger, WandbLogger):
            with _guard(logger, "summary"):
                logger.experiment.summary.update(dict(values))


def add_test_scores(
    place: Mapping[str, Any], save_dir: Path, scores: Mapping[str, Mapping[str, float]], settings: Settings
) -> None:
    """Put `eval`'s scores, by the name of their set, into the summary of the W&B run at `place`."""
    asked = wandb_among(settings.logger)
    send_data = asked is not None and sends_data(asked, settings, save_dir)
    unnamed = "data"
    if root := settings.data.get("root"):
        unnamed = Path(root).name if send_data else f"data_{alias(root)}"
    logger = GuardedWandbLogger(**{key: place[key] for key in PLACE}, save_dir=save_dir, send_data=send_data)
    log_summary(
        [logger],
        {
            f"test/{name or unnamed}/{key}": value
            for name, each in scores.items()
            for key, value in each.items()
        },
    )
    log.info(
        "The scores are in its summary, under %s.", ", ".join(f"test/{name or unnamed}" for name in scores)
    )
    finish([logger], 0)


def finish(loggers: Sequence[Logger], exit_code: int, best_checkpoint: Path | None = None) -> None:
    """End the W&B runs, which Lightning leaves open."""
    for logger in loggers:
        if not isinstance(logger, WandbLogger):
            continue
        with _guard(logger, "finish"):
            folder = logger.experiment.dir
            if not wait_for_upload(partial(_finish_run, logger, exit_code, best_checkpoint), exit_code):
                command = shlex.join(["wandb", "sync", "--no-skip-online", str(Path(folder).parent)])
                log.warning("W&B had not finished uploading. To send the rest: %s", command)


def _finish_run(logger: WandbLogger, exit_code: int, best_checkpoint: Path | None) -> None:
    run = logger.experiment
    if isinstance(logger, GuardedWandbLogger):
        with logger.guarded("table"):
            for send in logger.last_uploads:
                send()
        with logger.guarded("checkpoint"), tempfile.TemporaryDirectory() as scratch:
            if logger.log_checkpoint and best_checkpoint:
                file = logger.to_upload(best_checkpoint, Path(scratch))  # W&B stages a copy at once
                run.log_artifact(str(file), name=f"model-{run.id}", type="model", aliases=["best"])
    run.finish(exit_code)
