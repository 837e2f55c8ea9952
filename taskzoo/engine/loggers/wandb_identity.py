"""Which W&B run a training run is. It is kept in `config.yaml`, so that resuming and `eval` reach the same one."""

import json
import logging
import os
import re
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import WandbLogger

from taskzoo.engine.config.components import Component
from taskzoo.engine.config.nested import select
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.loggers.wandb_privacy import sends_data
from taskzoo.engine.run.folder import RunFolder
from taskzoo.engine.run.sharing import alias, public_config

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
#: The name of a folder that was made for a command which was given none.
TIME_STAMP = re.compile(r"\d{4}(-\d\d){2}_\d\d(-\d\d){2}(_eval)?(_\d+)?")


def identified(logger: Component, run_dir: Path, settings: Settings) -> Component:
    """Fill in the keys that are not set: from W&B's variables, or else with a new id and names after the folder."""
    variables = {key: os.environ[name] for key, name in VARIABLES.items() if os.environ.get(name)}
    given = {key: logger.get(key) for key in VARIABLES if logger.get(key)}
    if version := logger.get("version"):  # Lightning's other name for the id
        given.setdefault("id", version)
    for key in PLACE if os.environ.get("WANDB_SWEEP_ID") else ():
        if key in variables and str(given.pop(key, variables[key])) != variables[key]:
            log.warning(
                "%s.%s is not used: the sweep's agent has chosen %s.", logger.key, key, variables[key]
            )
    keys = {"id": secrets.token_hex(5)} | variables | given
    send_data = sends_data(logger, settings, run_dir)
    if not ("id" in given and (run_dir / "checkpoints").is_dir()):
        keys = _default_names(run_dir, settings, send_data) | keys
    elif logger.get("send_data") is None and not send_data:
        # A run without that key was named after its folder or its job's values. W&B keeps the names that it has.
        if given.get("name") == run_dir.name or "=" in str(given.get("name")):
            keys["name"] = None
        if given.get("group") == run_dir.parent.name:
            keys["group"] = None
    return _with_keys(logger, keys)


def _default_names(run_dir: Path, settings: Settings, send_data: bool) -> dict[str, str]:
    """Name a run after its folder, and a sweep's job after its values, as far as those may be sent."""

    def named_after(folder: Path, kind: str) -> str:
        return folder.name if send_data or TIME_STAMP.fullmatch(folder.name) else f"{kind}-{alias(folder)}"

    if (job := RunFolder(run_dir).read("job.json")) is None:
        return {"name": named_after(run_dir, settings.task.name)}
    swept = job["values"]
    # A key without a dot may choose a group's option, which the config does not hold as such.
    public = public_config(settings.as_record(settings.as_config()))
    choices = public_config({key: each for key, each in swept.items() if "." not in key})
    words = [
        f"{key}={each if isinstance(each, str) else json.dumps(each, separators=(',', ':'))}"
        for key, each in swept.items()
        if send_data or choices.get(key, select(public, key)) == each
    ]
    number = [] if words and len(words) == len(swept) else [f"job {job['job']}"]
    return {"name": ",".join([*number, *words]), "group": named_after(run_dir.parent, "sweep")}


def placed_as(logger: Component, runs: Iterable[Any]) -> Component:
    """Take the place of its own among the started `runs`. Only the server knows a user's default entity."""
    for run in runs:
        if run.id == logger.get("id") and not run.disabled:
            return _with_keys(logger, {key: getattr(run, key) for key in PLACE if getattr(run, key)})
    return logger


def _with_keys(logger: Component, values: dict[str, Any]) -> Component:
    # Lightning's own class hands the keys that it does not name on to `wandb.init`.
    return logger.with_values(**values) if logger.factory is WandbLogger else logger.with_known(values)
