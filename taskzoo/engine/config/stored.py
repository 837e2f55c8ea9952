"""Migrates what earlier releases saved of their config, in run folders, checkpoints and exports."""

from dataclasses import replace
from typing import Any

from taskzoo.core.checkpoint import Part
from taskzoo.engine.config import tree
from taskzoo.engine.config.nested import Config
from taskzoo.engine.config.request import Request, Typed

#: Classes that have moved since a release saved their names.
MOVED_CLASSES = {
    "taskzoo.engine.dashboards.base.Dashboard": "pytorch_lightning.loggers.logger.DummyLogger",
    "taskzoo.engine.dashboards.tensorboard.TensorBoardDashboard": (
        "taskzoo.engine.loggers.tensorboard.RunTensorBoardLogger"
    ),
    "taskzoo.engine.dashboards.wandb.WandbDashboard": "taskzoo.engine.loggers.wandb.GuardedWandbLogger",
}
#: Keys that are gone, and had no effect.
REMOVED_KEYS = ("limits.max_nesting",)


def migrated(saved: Config, prefix: str = "") -> Config:
    """Return a run's `config.yaml` with today's class names, and without the keys that are gone."""

    def entry(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return migrated(value, f"{prefix}{key}.")
        return MOVED_CLASSES.get(str(value), value) if key == "_target_" else value

    return {key: entry(key, value) for key, value in saved.items() if f"{prefix}{key}" not in REMOVED_KEYS}


def with_newer_keys(saved: Config, defaults: Config) -> Config:
    """Add the engine's keys that came after the run began. For a class, its constructor's defaults stand in."""
    config = defaults | {"kernels": False} | saved  # a run without that key has computed without them
    for key in (defaults.keys() & saved.keys()) - set(tree.GROUPS):
        if isinstance(defaults[key], dict) and isinstance(saved[key], dict):
            config[key] = defaults[key] | saved[key]
    return config


def is_repeated(saved: Typed, now: Typed) -> bool:
    """Whether a line of `overrides.yaml` says the same. Release 1 saved paths in quotes, so there 2024 is text."""
    return saved.value in (now.value, now.raw)


def with_class(model: Part) -> Part:
    """Add the class where a file names only an option of ours, as format 1 does."""
    if model.target or model.name not in tree.options("model"):
        return model
    return replace(
        model, target=tree.outline(Request("train"), {"model": model.name}).values["model"]["_target_"]
    )
