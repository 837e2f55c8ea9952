"""The `workspace` command: a saved W&B view of one task's runs."""

import logging
from pathlib import Path
from typing import Any

from taskzoo.core.task import Task
from taskzoo.engine.config.components import Component
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.configure import Invocation
from taskzoo.engine.loggers.chosen import plan_loggers, wandb_among
from taskzoo.engine.loggers.wandb import STEP_KEY, reason_to_stay_offline, stored_settings
from taskzoo.engine.plan import plan_monitor
from taskzoo.engine.run import console
from taskzoo.errors import UserError, import_extra

log = logging.getLogger(__name__)


def build_workspace(settings: Settings, logger: Component) -> Any:
    workspaces = import_extra("wandb_workspaces.workspaces", "workspaces", "The workspace command")
    panels = import_extra("wandb_workspaces.reports.v2", "workspaces", "The workspace command")
    task = settings.task.name
    metric = plan_monitor(settings).metric

    def lines(*keys: str) -> list[Any]:
        return [panels.LinePlot(title=key, x=STEP_KEY, y=[key]) for key in dict.fromkeys(keys)]

    def matching(title: str, pattern: str) -> Any:
        return panels.LinePlot(title=title, x=STEP_KEY, metric_regex=pattern)

    beside_baseline = panels.BarPlot(title=f"best {metric}", metrics=[f"best/{metric}", f"baseline/{metric}"])
    sections = {
        "Quality": [
            *lines(f"val/{metric}", "val/loss"),
            beside_baseline,
            matching("all scores", "^val/(?!loss)"),
        ],
        "Pictures": [
            panels.MediaBrowser(media_keys=[f"val/{title}"])
            for title in settings.task.subclass_of(Task).preview_titles
        ],
        "Optimisation": [
            *lines("train/loss", "train/lr", "train/grad_norm"),
            matching("terms", "^train/loss_"),
        ],
        "Speed": lines("train/samples_per_second", "train/data_wait"),
    }
    return workspaces.Workspace(
        entity=logger.get("entity"),
        project=logger.get("project"),
        name=f"taskzoo {task}",
        sections=[
            workspaces.Section(name=name, panels=each, is_open=True)
            for name, each in sections.items()
            if each
        ],
        settings=workspaces.WorkspaceSettings(x_axis=STEP_KEY),
        runset_settings=workspaces.RunsetSettings(filters=f"Config('task.name') = '{task}'"),
    )


def save_workspace(invocation: Invocation) -> None:
    settings = invocation.settings
    logger = wandb_among(plan_loggers(settings.logger, Path(), settings))  # with what W&B's variables say
    if logger is None or not logger.get("entity"):
        raise UserError("A workspace needs its owner. Add logger.entity=YOUR_TEAM, and keep logger=wandb.")
    workspace = build_workspace(settings, logger)
    stored = stored_settings()
    if reason := reason_to_stay_offline(stored.mode, stored.base_url):
        raise UserError(
            f"The workspace cannot be saved to W&B, as {reason}. It needs `wandb login` and a connection."
        )
    console.announce(
        f"task {settings.task.name} | saving a workspace in {workspace.entity}/{workspace.project}"
    )
    log.info("%s", workspace.save().url)
