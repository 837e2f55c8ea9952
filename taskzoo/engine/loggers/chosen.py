"""Builds the loggers that `logger=` chose, and sends them what Lightning has no common call for."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from pytorch_lightning.loggers.logger import DummyLogger

from taskzoo.engine.config.components import Component
from taskzoo.engine.loggers.wandb import GuardedWandbLogger
from taskzoo.engine.loggers.wandb_identity import identified, placed_as
from taskzoo.engine.loggers.wandb_upload import wait_for_upload
from taskzoo.errors import UserError
from taskzoo.io.images import read_tensor

log = logging.getLogger(__name__)


def wandb_among(loggers: Sequence[Component]) -> Component | None:
    return next((each for each in loggers if each.is_a(WandbLogger)), None)


def plan_loggers(loggers: Sequence[Component], run_dir: Path) -> tuple[Component, ...]:
    """Give a W&B run its id and name now, so that a resumed run continues it."""
    return tuple(identified(each, run_dir) if each.is_a(WandbLogger) else each for each in loggers)


def as_started(components: Sequence[Component], loggers: Sequence[Logger]) -> tuple[Component, ...]:
    """Return `components` with the id, project and entity that W&B gave the run. Call it on rank zero."""
    runs = [each.experiment for each in loggers if isinstance(each, WandbLogger)]
    return tuple(placed_as(each, runs) for each in components)


def build_loggers(components: Sequence[Component], run_dir: Path) -> list[Logger]:
    """A logger that is given no `save_dir` writes into the run's folder."""
    loggers = []
    for component in components:
        if component.get("save_dir") is None:
            component = component.with_known({"save_dir": str(run_dir)})
        logger = component.build(Logger)
        if isinstance(logger, CSVLogger) and Path(logger.log_dir).absolute() == run_dir:
            raise UserError(
                f"{component.key} would overwrite the run's own metrics.csv. Give it a name, such as csv."
            )
        loggers.append(logger)
    return [each for each in loggers if not isinstance(each, DummyLogger)]


def _guard(logger: Logger, action: str) -> AbstractContextManager[None]:
    return logger.guarded(action) if isinstance(logger, GuardedWandbLogger) else nullcontext()


def log_pictures(loggers: Sequence[Logger], files: Mapping[str, Path], step: int) -> None:
    for logger in loggers:
        for key, file in files.items():
            if isinstance(logger, WandbLogger):
                import wandb

                logger.log_metrics({key: wandb.Image(str(file))}, step)  # type: ignore[dict-item]
            elif isinstance(logger, TensorBoardLogger):
                logger.experiment.add_image(key, read_tensor(file), step)


def log_table(loggers: Sequence[Logger], key: str, rows: Sequence[Mapping[str, Any]], step: int) -> None:
    """For the end of a run. Sending a table waits for the server, so our own logger leaves it to `finish`."""
    for logger in loggers:
        if isinstance(logger, WandbLogger) and rows:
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
        with logger.guarded("checkpoint"):
            if logger.log_checkpoint and best_checkpoint:
                run.log_artifact(str(best_checkpoint), name=f"model-{run.id}", type="model", aliases=["best"])
    run.finish(exit_code)
