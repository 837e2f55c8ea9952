"""The config that W&B shows for a run which `wandb agent` started."""

import copy
import os
import shutil
from pathlib import Path

import yaml

from taskzoo.engine.config.nested import Config, select

PARAMETERS_FILE = "sweep-parameters.yaml"


def beside_sweep(config: Config, folder: Path) -> Config:
    """Return `config` with each of the sweep's parameters exactly once, under the sweep's name for it.

    W&B would show `optimizer.lr` twice, and let `model: raft` replace the section of that name.
    """
    parameters = _parameters(folder)
    config = copy.deepcopy(config)
    for name, value in parameters.items():
        key = name.lstrip("+")
        parent, _, last = key.rpartition(".")
        section = select(config, parent) if parent else config
        ours = section.pop(last, None) if isinstance(section, dict) else None
        if isinstance(ours, dict) and isinstance(value, dict):
            value = ours | value
        elif isinstance(ours, dict):
            config[f"{key}_config"] = ours
        config[name] = value
    return config


def _parameters(folder: Path) -> Config:
    """They are kept in the run's folder, since a run may be resumed without its agent."""
    kept = folder / PARAMETERS_FILE
    if from_agent := os.environ.get("WANDB_SWEEP_PARAM_PATH"):
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(from_agent, kept)
    entries = yaml.safe_load(kept.read_bytes()) if kept.is_file() else {}
    return {name: entry["value"] for name, entry in entries.items() if isinstance(entry, dict)}
