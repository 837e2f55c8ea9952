"""The `workspace` command: a saved W&B view of one task's runs."""

import logging
from typing import Any

from taskzoo.engine import build, console
from taskzoo.engine.config.checks import check_config
from taskzoo.engine.config.nested import Config
from taskzoo.engine.config.request import Request
from taskzoo.engine.dashboards.base import STEP_KEY
from taskzoo.engine.dashboards.wandb import reason_to_stay_offline, stored_settings
from taskzoo.engine.weights import Weights
from taskzoo.errors import UserError, import_extra

log = logging.getLogger(__name__)


def build_workspace(config: Config) -> Any:
    workspaces = import_extra("wandb_workspaces.workspaces", "workspaces", "The workspace command")
    panels = import_extra("wandb_workspaces.reports.v2", "workspaces", "The workspace command")
    task, (metric, _) = config["task"]["name"], build.monitored(config)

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
            for title in build.task_class(config).preview_titles
        ],
        "Optimisation": [
            *lines("train/loss", "train/lr", "train/grad_norm"),
            matching("terms", "^train/loss_"),
        ],
        "Speed": lines("train/samples_per_second", "train/data_wait"),
    }
    return workspaces.Workspace(
        entity=config["logger"]["entity"],
        project=config["logger"]["project"],
        name=f"taskzoo {task}",
        sections=[
            workspaces.Section(name=name, panels=each, is_open=True)
            for name, each in sections.items()
            if each
        ],
        settings=workspaces.WorkspaceSettings(x_axis=STEP_KEY),
        runset_settings=workspaces.RunsetSettings(filters=f"Config('task.name') = '{task}'"),
    )


def save_workspace(request: Request, config: Config, weights: Weights | None) -> None:
    check_config(config, "workspace")
    if not config["logger"].get("entity"):
        raise UserError("A workspace needs its owner. Add logger.entity=YOUR_TEAM, and keep logger=wandb.")
    workspace, settings = build_workspace(config), stored_settings()
    if reason := reason_to_stay_offline(settings.mode, settings.base_url):
        raise UserError(
            f"The workspace cannot be saved to W&B, as {reason}. It needs `wandb login` and a connection."
        )
    console.announce(
        f"task {config['task']['name']} | saving a workspace in {workspace.entity}/{workspace.project}"
    )
    log.info("%s", workspace.save().url)
