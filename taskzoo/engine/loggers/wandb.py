"""Weights & Biases, which never prompts and never blocks a run."""

import contextlib
import logging
import os
import shlex
import threading
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from lightning_fabric.loggers.logger import rank_zero_experiment
from pytorch_lightning.loggers import WandbLogger
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.utilities import rank_zero_only

from taskzoo.engine.loggers.wandb_privacy import NUMBERS_ONLY, in_words, withhold_error_reports
from taskzoo.engine.loggers.wandb_sweep import beside_sweep
from taskzoo.engine.run.sharing import public_config

log = logging.getLogger(__name__)

STEP_KEY = "trainer/global_step"
PROBE_SECONDS = 4
START_SECONDS = 20
UPLOAD_SECONDS = 900  # at the end; what is left then stays on disk for `wandb sync`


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
    """Return why W&B cannot be used live, or None if it can."""
    import wandb

    os.environ["WANDB_SILENT"] = "true"  # or a login asks the server for the name to greet
    if mode in ("offline", "dryrun", "disabled"):
        return f"its mode is {mode}"
    try:
        # This only looks where W&B keeps logins. It refuses to do so beside a run.
        if wandb.run is None and not wandb.login(prompt=False, verify=False):
            return "you are not logged in"
    except wandb.Error as error:
        return f"the login cannot be used ({error})"
    return None if _answers(server) else f"{server} is unreachable"


class GuardedWandbLogger(WandbLogger):
    """Lightning's W&B logger, but it goes offline instead of prompting, and its failures never end a run.

    Args:
        project: the W&B project that gets the run.
        entity: the team that owns the project. Null follows `WANDB_ENTITY`, and then your account.
        name: the run's name. Null follows `WANDB_NAME`, and then the run's folder. Where the folder's name may
            not be sent, the task and six digits stand for it.
        group: the group to show the run in. Null follows `WANDB_RUN_GROUP`. A sweep's jobs share one.
        tags: labels to filter runs by. An empty list follows `WANDB_TAGS`.
        id: the W&B run to write to. Null follows `WANDB_RUN_ID`, or makes a new one, which a resumed run keeps.
        log_checkpoint: upload the best weights as an artifact when the run has finished.
        save_dir: where W&B keeps its files, if not in the run's folder.
        send_data: also send previews, file names, paths, the command line and the package list. `auto` does so
            only for the bundled data.
    """

    def __init__(
        self,
        project: str = "taskzoo",
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        id: str | None = None,
        log_checkpoint: bool = False,
        save_dir: str | Path = ".",
        send_data: bool | Literal["auto"] = "auto",
    ) -> None:
        super().__init__(name=name, save_dir=save_dir, id=id, project=project)
        self.identity: dict[str, Any] = {
            "project": project,
            "entity": entity,
            "name": name,
            "group": group,
            "id": id,
        }
        self.tags = list(tags)
        self.log_checkpoint = log_checkpoint
        self.send_data = send_data is True
        #: Given the best checkpoint and a scratch folder, it returns the file to upload.
        self.to_upload: Callable[[Path, Path], Path] = lambda checkpoint, _: checkpoint
        self.last_uploads: list[Callable[[], None]] = []
        self._folder = Path(save_dir, "wandb")
        self._config: dict[str, Any] | None = None
        self._run: Any = None
        self._failures: set[str] = set()

    @contextlib.contextmanager
    def guarded(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if action not in self._failures:
                log.warning(
                    "The logger failed (%s: %s). The run goes on; metrics.csv has every number.",
                    action,
                    error,
                )
            self._failures.add(action)

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        if self._run is None:
            self._run = DummyLogger().experiment
            with self.guarded("start"):
                self._run = self._start()
        return self._run

    @rank_zero_only
    def log_hyperparams(self, params: Any) -> None:
        is_first = self._run is None  # the run then starts with them
        with self.guarded("config"):
            config = dict(params if isinstance(params, Mapping) else vars(params))
            config = config if self.send_data else public_config(config)
            if is_first:
                self._config = beside_sweep(config, self._folder)
            else:
                super().log_hyperparams(config)
        if is_first:
            self.experiment.define_metric(STEP_KEY)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with self.guarded("log"):
            super().log_metrics(metrics, step)

    def _start(self) -> Any:
        if not self.send_data:
            withhold_error_reports()
        import wandb

        configured = stored_settings()
        mode = "disabled" if configured.mode == "disabled" else "offline"
        if mode != "disabled":
            log.info(in_words(self.send_data))
        reason = reason_to_stay_offline(configured.mode, configured.base_url)
        if reason is None:
            try:
                run = self._init("online")
            except wandb.Error as error:
                reason = f"it could not start online ({error})"
            else:
                log.info("W&B: %s", run.url)
                return run
        if wandb.run is None:
            wandb.teardown()  # or it keeps the settings that it has read so far
        os.environ["WANDB_MODE"] = mode  # for the whole process, and so for a user's own calls too
        run = self._init(mode)
        level = logging.INFO if reason.startswith(("its", "you")) else logging.WARNING
        log.log(
            level,
            "W&B is offline, as %s. To upload later: wandb sync %s/offline-run-*",
            reason,
            shlex.quote(str(self._folder)),
        )
        return run

    def _init(self, mode: Any) -> Any:
        import wandb

        settings: dict[str, Any] = {"silent": True, "console": "off"} | (
            {} if self.send_data else NUMBERS_ONLY
        )
        run = wandb.init(
            **self.identity,
            tags=self.tags or None,
            dir=self.save_dir,
            config=self._config,
            mode=mode,
            resume="allow",  # offline too, so that `wandb sync` appends the parts of a resumed run
            settings=wandb.Settings(**settings, init_timeout=START_SECONDS, finish_timeout=UPLOAD_SECONDS),
        )
        run.define_metric("*", step_metric=STEP_KEY)
        return run
