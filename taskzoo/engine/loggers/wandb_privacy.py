"""What a W&B run is told. `logger.send_data` decides it, for our logger and for Lightning's alike."""

import os
from pathlib import Path
from typing import Any

import torch

from taskzoo.core.checkpoint import Checkpoint
from taskzoo.engine.config.components import Component
from taskzoo.engine.config.environment import RECORD
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.run.sharing import is_bundled, public_description
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import read_weights

#: W&B's settings against all that its client collects by itself: the command line, the working folder, SLURM's
#: variables, the host, the user, git's remote, the code, the packages and the console.
NUMBERS_ONLY: dict[str, Any] = {
    "x_disable_meta": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "label_disable": True,
    "sagemaker_disable": True,
    "console": "off",
    "host": "",
    "docker": "",
}


def sends_data(logger: Component, settings: Settings, run_dir: Path) -> bool:
    """`auto` is decided anew by each command, since a resumed demo may have been given other data."""
    asked = logger.get("send_data")
    if asked in (None, "auto"):
        return is_bundled(settings, run_dir)
    if not isinstance(asked, bool):
        raise UserError(f"{logger.key}.send_data={asked} must be true, false or auto.")
    return asked


def in_words(send_data: bool) -> str:
    if send_data:
        return (
            "W&B gets numbers, previews, file names, the config with its paths, the command line and the package "
            "list. logger.send_data=false leaves numbers and a config without paths or names."
        )
    return (
        "W&B gets numbers and a config without paths or names. logger.send_data=true adds previews, file names, "
        "paths, the command line and the package list."
    )


def withhold_error_reports() -> None:
    """The client's reports of its own failures hold paths, so they are off even where a user has asked for them."""
    os.environ["WANDB_ERROR_REPORTING"] = "false"


def restrain_client() -> None:
    """Put `NUMBERS_ONLY` into W&B's variables, which reach a `wandb.init` that is not ours."""
    withhold_error_reports()
    for name, value in NUMBERS_ONLY.items():
        variable = f"WANDB__{name[2:]}" if name.startswith("x_") else f"WANDB_{name}"
        os.environ[variable.upper()] = str(value).lower()


def checkpoint_to_send(settings: Settings, send_data: bool, source: Path, folder: Path) -> Path:
    """Return `source`, or else a copy in `folder` that tells no more than an export, and that `weights=` reads."""
    if send_data and RECORD not in settings.as_record(settings.as_config()):  # no variable's value is in it
        return source
    saved = Checkpoint(read_weights(source).contents, source)
    copy = Checkpoint({"state_dict": saved.state, "global_step": saved.step})
    copy.store_baseline(saved.baseline)
    copy.describe(public_description(saved.description, settings))
    torch.save(copy.contents, folder / source.name)
    return folder / source.name
