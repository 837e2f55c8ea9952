"""Reads what finished runs, evaluations and sweeps have left in their folders. It imports none of their code."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from taskzoo.commands.sweep.folders import JOB_FILE
from taskzoo.engine.config.environment import RECORD
from taskzoo.engine.config.nested import leaves
from taskzoo.engine.config.stored import migrated
from taskzoo.engine.run.folder import RunFolder
from taskzoo.engine.run.sample_table import SAMPLES_FILE
from taskzoo.errors import UserError
from taskzoo.io.files import natural_key
from taskzoo.io.text import read_records

log = logging.getLogger(__name__)

#: These change where and how fast a run goes, but not what it learns.
IGNORED_KEYS = (
    "run_dir",
    "resume",
    "checkpoint.copy_to",
    "logger",
    "log_to_run",
    "data.num_workers",
    "trainer.log_every_n_steps",
    RECORD,
)
#: Begins the keys of the run that an evaluation's weights are from.
TRAINED = "trained."


class Sample(NamedTuple):
    source: str
    score: float


@dataclass(frozen=True, eq=False)
class Run:
    """A finished `train` or `eval`."""

    folder: Path
    name: str
    result: dict[str, Any]

    @property
    def metrics(self) -> dict[str, float | None]:
        return dict(self.result.get("metrics", {}))

    @property
    def scoring(self) -> dict[str, Any]:
        """Empty for a run that is older than `compare`."""
        return dict(self.result.get("scoring", {}))

    @property
    def step(self) -> int | None:
        return self.result.get("step")

    @property
    def is_evaluation(self) -> bool:
        return "weights" in self.result

    @property
    def weights(self) -> Path:
        """The file whose scores `metrics` are."""
        return (
            Path(self.result["weights"]) if self.is_evaluation else self.folder / "checkpoints" / "last.ckpt"
        )

    @cached_property
    def config(self) -> dict[str, Any]:
        return _flat_config(self.folder)

    @cached_property
    def keys(self) -> dict[str, Any]:
        """The values that describe the run. For an evaluation, its training run's stand in for the weights' path."""
        trained = _flat_config(self.weights.parent.parent) if self.is_evaluation else {}
        if not trained:
            return self.config
        return self.config | {"weights": self.weights.name} | {TRAINED + key: trained[key] for key in trained}

    @cached_property
    def typed(self) -> list[str]:
        """The overrides that the run, or the evaluated run, was started with."""
        return list(RunFolder(self.weights.parent.parent).read("overrides.yaml", []))

    def samples(self, metric: str) -> dict[str, Sample]:
        """Return each sample's score by its name, where it has one. Of several sets, that is the first."""
        file = self.folder / SAMPLES_FILE
        rows = read_records(file) if file.is_file() else []
        try:
            samples = {
                row["name"]: Sample(row.get("source") or row["name"], float(row.get(metric) or "nan"))
                for row in rows
                if row.get("set") == rows[0].get("set")
            }
        except (KeyError, ValueError):
            raise UserError(f"{file} is not as taskzoo wrote it. Restore it, or run eval again.") from None
        return {name: sample for name, sample in samples.items() if math.isfinite(sample.score)}


def _flat_config(folder: Path) -> dict[str, Any]:
    keys = dict(leaves(migrated(RunFolder(folder).read("config.yaml", {}))))
    if keys:
        keys |= RunFolder(folder).read("result.json", {}).get("repeat", {})
    return {
        key: value
        for key, value in keys.items()
        if not f"{key}.".startswith(tuple(f"{each}." for each in IGNORED_KEYS))
    }


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Return the finished runs among `paths`, with a sweep's jobs in its place, and say which are left out."""
    folders = list(dict.fromkeys(folder.absolute() for path in paths for folder in _run_folders(path)))
    common = os.path.commonpath([folder.parent for folder in folders])
    runs = []
    for folder in folders:
        result = RunFolder(folder).read("result.json", {})
        if result.get("status") == "finished" and result.get("metrics"):
            runs.append(Run(folder, folder.relative_to(common).as_posix(), result))
        else:
            status = result.get("status", "running or was killed")
            log.warning(
                "%s is left out, since it is %s.", folder, "unscored" if status == "finished" else status
            )
    if len(runs) < 2:
        raise UserError(f"runs: a comparison needs two finished runs, but there are {len(runs)}. Name more.")
    if other := next((run for run in runs if run.result["task"] != runs[0].result["task"]), None):
        raise UserError(
            f"runs: {runs[0].name} is task={runs[0].result['task']}, but {other.name} is "
            f"task={other.result['task']}. Compare one task at a time."
        )
    for run in runs:
        if len(run.result.get("sets", {})) > 1:
            log.warning("%s scored several sets. Only the first is compared.", run.name)
    return runs


def _run_folders(path: Path) -> list[Path]:
    if not path.is_dir():
        raise UserError(f"runs: {path} is not a folder. Name the folder of a run, an evaluation or a sweep.")
    if RunFolder(path).holds_run():
        return [path]
    jobs = sorted((file.parent for file in path.glob(f"*/{JOB_FILE}")), key=lambda job: natural_key(job.name))
    if not jobs:
        raise UserError(
            f"runs: {path} holds neither a run nor a sweep. For the runs inside it, write {path}/*"
        )
    return jobs
