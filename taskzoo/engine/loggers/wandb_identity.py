"""Which W&B run a training run is. It is kept in `config.yaml`, so that resuming and `eval` reach the same one."""

import logging
import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import WandbLogger

from taskzoo.engine.config.components import Component

log = logging.getLogger(__name__)

VARIABLES = {
    "project": "WANDB_PROJECT",
    "entity": "WANDB_ENTITY",
    "id": "WANDB_RUN_ID",
    "name": "WANDB_NAME",
    "group": "WANDB_RUN_GROUP",
}
#: The keys that say where a run is. Under `wandb agent`, W&B takes them from its variables alone.
PLACE = ("project", "entity", "id")


def identified(logger: Component, run_dir: Path) -> Component:
    """Fill in the keys that are not set: from W&B's variables, or else with a new id and the folder's name."""
    defaults = {"id": secrets.token_hex(5), "name": run_dir.name}
    variables = {key: os.environ[name] for key, name in VARIABLES.items() if os.environ.get(name)}
    given = {key: logger.get(key) for key in VARIABLES if logger.get(key)}
    if version := logger.get("version"):  # Lightning's other name for the id
        given.setdefault("id", version)
    for key in PLACE if os.environ.get("WANDB_SWEEP_ID") else ():
        if key in variables and str(given.pop(key, variables[key])) != variables[key]:
            log.warning(
                "%s.%s is not used: the sweep's agent has chosen %s.", logger.key, key, variables[key]
            )
    return _with_keys(logger, defaults | variables | given)


def placed_as(logger: Component, runs: Iterable[Any]) -> Component:
    """Take the place of its own among the started `runs`. Only the server knows a user's default entity."""
    for run in runs:
        if run.id == logger.get("id") and not run.disabled:
            return _with_keys(logger, {key: getattr(run, key) for key in PLACE if getattr(run, key)})
    return logger


def _with_keys(logger: Component, values: dict[str, Any]) -> Component:
    # Lightning's own class hands the keys that it does not name on to `wandb.init`.
    return logger.with_values(**values) if logger.factory is WandbLogger else logger.with_known(values)
