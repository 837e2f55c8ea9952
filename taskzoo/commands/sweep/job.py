"""One job of a sweep, as Hydra's launcher calls it. It may be pickled to another machine."""

import logging
import math
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from taskzoo.commands.sweep.folders import JOB_FILE, job_folder
from taskzoo.commands.sweep.summary import ranked_scores
from taskzoo.core.signals import SAVED_AND_STOPPED, stop_signals
from taskzoo.engine.config.hydra_session import JOB_NUMBER_VARIABLE
from taskzoo.engine.config.nested import map_text
from taskzoo.engine.config.request import COPY_KEY, parse, quote
from taskzoo.engine.distributed.processes import pass_signal, start_child
from taskzoo.engine.run import console
from taskzoo.engine.run.failures import Interrupted
from taskzoo.engine.run.folder import RunFolder
from taskzoo.errors import UserError
from taskzoo.io.urls import is_url, joined, without_secrets

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    command: list[str]  # with the overrides that all jobs share
    shared: dict[str, Any]  # their values, by key
    folder: Path
    sweep_id: str
    metric: str
    mode: str
    log_name: str
    copy_to: str | None

    def __call__(self, _config: Any) -> float:
        """Return the job's objective. A failure gives the worst value, so that the other jobs still run."""
        console.start()
        console.announce()
        hydra = HydraConfig.get()
        texts = cast(list[str], OmegaConf.to_container(hydra.overrides.task))  # with ${oc.env:...} unresolved
        # Hydra gets values with a `++`, which would switch off the job's own check of their keys.
        overrides = [parse(text.removeprefix("++")) for text in texts]
        swept = [each for each in overrides if each.key not in self.shared]
        label = ",".join(without_secrets(each.text.replace("'", "").lstrip("+")) for each in swept) or "job"
        values = {each.key: map_text(each.value, without_secrets) for each in swept}
        run = job_folder(self.folder, hydra.job.num, label, values, self.shared, self.sweep_id)
        arguments = [each.text for each in swept] + [f"run_dir={quote(str(run.path))}"]
        if is_url(copy_to := values.get(COPY_KEY, self.copy_to)):
            arguments.append(f"{COPY_KEY}={quote(joined(copy_to, run.path.name))}")
        log.info("\nJob %d: %s", hydra.job.num, label)
        run.path.mkdir(parents=True, exist_ok=True)
        record = {"job": hydra.job.num, "sweep": self.sweep_id, "values": values}
        run.write(JOB_FILE, record)
        log_file = run.path / self.log_name
        logged_before = log_file.stat().st_size if log_file.exists() else 0
        code, received = _run_forwarding_signals([*self.command, *arguments], hydra.job.num, log_file)
        record["exit_status"] = code
        if code not in (0, *SAVED_AND_STOPPED) and not received:
            record["error"] = (
                console.last_error(log_file, logged_before) or f"The job ended with status {code}."
            )
            if not (
                run.path / "result.json"
            ).exists():  # it was refused or killed before it could say so itself
                run.write("result.json", {"status": "failed", "error": record["error"]})
        run.write(JOB_FILE, record)
        if received:
            _pass_on(received)
        # A job that has met its time limit has a score too.
        value = None if "error" in record else ranked_scores(_result(run)).get(self.metric)
        return float(value) if value is not None else -math.inf if self.mode == "max" else math.inf


def _result(run: RunFolder) -> dict[str, Any]:
    try:
        return dict(run.read("result.json", {}))
    except UserError:
        return {}


def _run_forwarding_signals(command: list[str], job_number: int, log_file: Path) -> tuple[int, int]:
    """Return the command's exit status, and the signal that this process got meanwhile, or 0."""
    child = start_child(
        command, **{JOB_NUMBER_VARIABLE: str(job_number), console.LOG_VARIABLE: str(log_file)}
    )
    received = []

    def forward(number: int, _frame: object) -> None:
        received.append(number)
        pass_signal(child, number)

    earlier = {number: signal.signal(number, forward) for number in stop_signals()}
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
