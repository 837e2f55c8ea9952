"""Weights & Biases, which never prompts and never blocks a run."""

import contextlib
import logging
import netrc
import os
import threading
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from taskzoo.engine.dashboards.base import STEP_KEY, Dashboard

log = logging.getLogger(__name__)

PROBE_SECONDS = 4
START_SECONDS = 20
UPLOAD_SECONDS = 900  # at the end; what is left then stays on disk for `wandb sync`


def _logged_in(server: str) -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    for file in (os.environ.get("NETRC"), Path.home() / ".netrc", Path.home() / "_netrc"):
        with contextlib.suppress(OSError, netrc.NetrcParseError):
            if file and urlsplit(server).netloc in netrc.netrc(file).hosts:
                return True
    return False


def _answers(server: str) -> bool:
    answered = threading.Event()

    def ask() -> None:
        with contextlib.suppress(OSError, ValueError):
            with contextlib.suppress(urllib.error.HTTPError):  # any status shows that it is there
                urllib.request.urlopen(server, timeout=PROBE_SECONDS).close()
            answered.set()

    probe = threading.Thread(target=ask, daemon=True)  # a thread, as name look-ups ignore the timeout
    probe.start()
    probe.join(PROBE_SECONDS)
    return answered.is_set()


def stored_settings() -> Any:
    """W&B's settings as `wandb offline`, `wandb login --host` and the environment leave them."""
    import wandb

    settings = wandb.Settings()
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    return settings


def reason_to_stay_offline(mode: str, server: str) -> str | None:
    if mode in ("offline", "dryrun", "disabled"):
        return f"its mode is {mode}"
    if not _logged_in(server):
        return "you are not logged in"
    return None if _answers(server) else f"{server} is unreachable"


class WandbDashboard(Dashboard):
    def __init__(
        self,
        project: str = "taskzoo",
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        id: str | None = None,
        log_checkpoint: bool = False,
    ) -> None:
        self.identity: dict[str, Any] = {
            "project": project,
            "entity": entity,
            "name": name,
            "group": group,
            "id": id,
        }
        self.tags, self.log_checkpoint = list(tags), log_checkpoint

    def start(self, folder: Path, config: Mapping[str, Any] | None) -> None:
        import wandb

        self.wandb = wandb
        configured = stored_settings()
        mode = "disabled" if configured.mode == "disabled" else "offline"
        reason = reason_to_stay_offline(configured.mode, configured.base_url)
        if reason is None:
            try:
                self._begin("online", folder, config)
            except wandb.Error as error:
                reason = f"it could not start online ({error})"
                wandb.teardown()
            else:
                log.info("W&B: %s", self.run.url)
                return
        os.environ["WANDB_MODE"] = mode  # process-wide, which also switches its error reports off
        self._begin(mode, folder, config)
        level = logging.INFO if reason.startswith(("its", "you")) else logging.WARNING
        log.log(
            level,
            "W&B is offline, as %s. To upload later: wandb sync %s",
            reason,
            folder / "wandb/offline-run-*",
        )

    def _begin(self, mode: Any, folder: Path, config: Mapping[str, Any] | None) -> None:
        os.environ["WANDB_SILENT"] = "true"
        self.run = self.wandb.init(
            **self.identity,
            tags=self.tags or None,
            dir=str(folder),
            config=None if config is None else dict(config),
            mode=mode,
            resume="allow" if mode == "online" else None,
            settings=self.wandb.Settings(
                silent=True, console="off", init_timeout=START_SECONDS, finish_timeout=UPLOAD_SECONDS
            ),
        )
        self.run.define_metric("*", step_metric=STEP_KEY)

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        self.run.log({**values, STEP_KEY: step})

    def pictures(self, files: Mapping[str, Path], step: int) -> None:
        self.run.log({key: self.wandb.Image(str(file)) for key, file in files.items()} | {STEP_KEY: step})

    def table(self, key: str, rows: Sequence[Mapping[str, Any]], step: int) -> None:
        columns: list[Any] = list(rows[0])
        table = self.wandb.Table(columns, [[row.get(column) for column in columns] for row in rows])
        self.run.log({key: table, STEP_KEY: step})

    def summary(self, values: Mapping[str, float]) -> None:
        self.run.summary.update(dict(values))

    def finish(self, exit_code: int, best_checkpoint: Path | None = None) -> None:
        if self.log_checkpoint and best_checkpoint is not None:
            self.run.log_artifact(
                str(best_checkpoint), name=f"model-{self.run.id}", type="model", aliases=["best"]
            )
        self.run.finish(exit_code)
