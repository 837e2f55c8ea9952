"""One job of a sweep, as Hydra's launcher calls it. It may be pickled to another machine."""

import logging
import math
import re
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from taskzoo.engine.config.hydra_session import JOB_NUMBER_VARIABLE
from taskzoo.engine.config.request import parse, quote
from taskzoo.engine.distributed.processes import start_child
from taskzoo.engine.run import console
from taskzoo.engine.run.failures import Interrupted
from taskzoo.engine.run.folder import RunFolder
from taskzoo.errors import UserError

log = logging.getLogger(__name__)

FORWARDED = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
]
LONGEST_FOLDER_NAME = 120
JOB_FILE = "job.json"


@dataclass(frozen=True)
class Job:
    command: list[str]  # with the overrides that all jobs share
    shared_keys: frozenset[str]
    folder: Path
    sweep_id: str
    metric: str
    mode: str
    wandb_key: str | None  # where the config has the W&B logger, if any

    def __call__(self, _config: Any) -> float:
        """Return the job's objective. A failure gives the worst value, so that the other jobs still run."""
        console.start()
        console.announce()
        hydra = HydraConfig.get()
        # Hydra gets values with a `++`, which would switch off the job's own check of their keys.
        overrides = [parse(text.removeprefix("++")) for text in hydra.overrides.task]
        swept = [each for each in overrides if each.key not in self.shared_keys]
        label = ",".join(each.text.replace("'", "").lstrip("+") for each in swept) or "job"
        name = re.sub(r"[^\w.,=+-]+", "_", f"{hydra.job.num}_{label}")[:LONGEST_FOLDER_NAME]
        run = RunFolder(self.folder / name)
        arguments = [each.text for each in swept] + [f"run_dir={quote(str(run.path))}"]
        if self.wandb_key:
            names = {f"{self.wandb_key}.group": self.folder.name, f"{self.wandb_key}.name": label}
            arguments += [
                f"++{key}={quote(value)}" for key, value in names.items() if key not in self.shared_keys
            ]
        log.info("\nJob %d: %s", hydra.job.num, label)
        run.path.mkdir(parents=True, exist_ok=True)
        record = {
            "job": hydra.job.num,
            "sweep": self.sweep_id,
            "values": {each.key: each.value for each in swept},
        }
        run.write(JOB_FILE, record)
        code, received = _run_forwarding_signals([*self.command, *arguments], hydra.job.num)
        run.write(JOB_FILE, record | {"exit_status": code})
        if code and not received:
            _mark_failed(run, code)
        if received:
            _pass_on(received)
        value = _result(run).get("best", {}).get("metrics", {}).get(self.metric) if code == 0 else None
        return float(value) if value is not None else -math.inf if self.mode == "max" else math.inf


def _result(run: RunFolder) -> dict[str, Any]:
    try:
        return dict(run.read("result.json", {}))
    except UserError:
        return {}


def _mark_failed(run: RunFolder, code: int) -> None:
    """For a job that was refused or killed before it could say so itself. An earlier result is kept."""
    if not (run.path / "result.json").exists():
        run.write("result.json", {"status": "failed", "error": f"The job ended with status {code}."})


def _run_forwarding_signals(command: list[str], job_number: int) -> tuple[int, int]:
    """Return the command's exit status, and the signal that this process got meanwhile, or 0."""
    child = start_child(command, **{JOB_NUMBER_VARIABLE: str(job_number)})
    received = []

    def forward(number: int, _frame: object) -> None:
        received.append(number)
        child.send_signal(number)

    earlier = {number: signal.signal(number, forward) for number in FORWARDED}
    try:
        return child.wait(), received[0] if received else 0
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _pass_on(number: int) -> None:
    """The job has saved. Now let a launcher's own handler requeue it, or else end the sweep."""
    handler = signal.getsignal(number)
    if callable(handler):
        handler(number, None)
    raise Interrupted(number)
