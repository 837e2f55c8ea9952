"""The ranked table, the table of repeats and the comparison plot of a sweep."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from taskzoo.commands.comparable import obstacle
from taskzoo.commands.repeats import REPEAT_KEYS, Spread, spread_columns
from taskzoo.commands.sweep.folders import JOB_FILE
from taskzoo.engine.run import console
from taskzoo.engine.run.folder import RunFolder
from taskzoo.engine.run.history import plot_curves, read_history
from taskzoo.io.text import write_records

log = logging.getLogger(__name__)

RUNS_PLOTTED = 10
OUTPUTS = ("summary.csv", "groups.csv", "comparison.png")


def ranked_scores(result: dict[str, Any]) -> dict[str, Any]:
    """Return a training run's best scores, or an evaluation's only ones."""
    return dict(result.get("best", result).get("metrics", {}))


@dataclass
class Outcome:
    """What one job has left."""

    job: int
    values: dict[str, Any]
    status: str
    error: str | None
    result: dict[str, Any]
    folder: Path
    #: Jobs of one number were scored alike, and are ranked together. None for a job without a final score.
    problem: int | None = None

    @property
    def scores(self) -> dict[str, Any]:
        return ranked_scores(self.result)


def summarise(folder: Path, sweep_id: str, metric: str, mode: str) -> list[Outcome]:
    """Print and save the jobs of this sweep, best first among those that compare, and return them."""
    jobs = _read_jobs(folder, sweep_id)
    if not jobs:
        return jobs
    problems = _number_problems(jobs, metric)
    sign = -1 if mode == "max" else 1
    jobs.sort(key=lambda job: (job.status != "finished", job.scores.get(metric) is None))
    ranking = _ranking([(job.problem, job.scores.get(metric)) for job in jobs], sign)
    jobs = [jobs[index] for index in ranking]
    rows = [
        {
            "rank": rank,
            **({"problem": job.problem} if len(problems) > 1 else {}),
            "job": job.job,
            **job.values,
            "status": job.status,
            "best_step": job.result.get("best", job.result).get("step"),
            metric: None,
            **job.scores,
            "baseline": job.result.get("baseline", {}).get(metric),
            "folder": job.folder.name,
            **({"error": job.error} if job.error else {}),
        }
        for job, rank in zip(jobs, ranking.values(), strict=True)
    ]
    write_records(folder / "summary.csv", rows)
    curves = {job.folder.name: read_history(job.folder / "metrics.csv") for job in jobs[:RUNS_PLOTTED]}
    baselines = jobs[0].result.get("baselines") if len(problems) == 1 else None
    plot_curves(folder / "comparison.png", curves, [f"val/{metric}", "train/loss", "val/loss"], baselines)
    swept = list(dict.fromkeys(key for job in jobs for key in job.values))
    shown = ["rank", "problem", "job", *swept, "status", "best_step", metric, "baseline"]
    shown = [key for key in shown if key in swept or any(row.get(key) is not None for row in rows)]
    cells = [[_as_typed(row.get(key)) if key in swept else row.get(key) for key in shown] for row in rows]
    log.info("\nSweep, by best %s:\n%s", metric, console.table(shown, cells))
    if len(problems) > 1:
        log.info("Jobs are ranked only within one problem: the same samples, inputs and kind of score.")
    log.info("\nSummary: %s", folder / "summary.csv")
    if set(swept) & set(REPEAT_KEYS):
        _summarise_repeats(folder / "groups.csv", jobs, swept, metric, sign)
    return jobs


def why_weights_are_unranked(jobs: Sequence[Outcome], metric: str) -> str | None:
    """Name two evaluations that differ only in their weights, and yet do not compare."""
    scored = sorted((job for job in jobs if job.problem and "weights" in job.result), key=lambda job: job.job)
    for first, second in itertools.combinations(scored, 2):
        is_asked_alike = first.values | {"weights": None} == second.values | {"weights": None}
        if is_asked_alike and (reason := obstacle(first.result, second.result, metric)):
            return f"Jobs {first.job} and {second.job} cannot be ranked. {reason}"
    return None


def _read_jobs(folder: Path, sweep_id: str) -> list[Outcome]:
    jobs = []
    for run in (RunFolder(file.parent) for file in folder.glob(f"*/{JOB_FILE}")):
        job = run.read(JOB_FILE)
        result = run.read("result.json", {})
        if job["sweep"] != sweep_id:  # left by an earlier sweep over other values
            continue
        status = {0: "finished", 130: "interrupted", 143: "interrupted"}.get(job.get("exit_status"), "failed")
        if status == "failed" and result.get("status") != "failed":
            result = {}  # it was refused, so these are an earlier run's
        jobs.append(Outcome(job["job"], job["values"], status, job.get("error"), result, run.path))
    return sorted(jobs, key=lambda job: job.job)


def _number_problems(jobs: Sequence[Outcome], metric: str) -> list[Outcome]:
    """Set each scored job's `problem`, and return the first job of each."""
    firsts: list[Outcome] = []
    for job in jobs:
        if job.status == "finished" and job.scores.get(metric) is not None:
            alike = (each.problem for each in firsts if obstacle(each.result, job.result, metric) is None)
            job.problem = next(alike, len(firsts) + 1)
            if job.problem == len(firsts) + 1:
                firsts.append(job)
    return firsts


def _ranking(entries: Sequence[tuple[Hashable, float | None]], sign: int) -> dict[int, int | None]:
    """Take each entry's problem and score, and return the ranks by index, in the order to show.

    An entry has no rank without a problem, or where its problem is one of several and it has no rival.
    """
    scores: dict[Hashable, dict[int, float]] = defaultdict(dict)
    for index, (problem, score) in enumerate(entries):
        if problem and score is not None:
            scores[problem][index] = sign * score
    ranks = {
        index: rank if len(rivals) > 1 or len(scores) == 1 else None
        for rivals in scores.values()
        for rank, index in enumerate(sorted(rivals, key=rivals.__getitem__), start=1)
    }
    return ranks | {index: None for index in range(len(entries)) if index not in ranks}


def _summarise_repeats(file: Path, jobs: Sequence[Outcome], swept: list[str], metric: str, sign: int) -> None:
    """Print and save the mean and spread of the jobs that differ only in seed or split."""
    keys = [key for key in swept if key not in REPEAT_KEYS]
    metrics = dict.fromkeys([metric, *(name for job in jobs for name in job.scores)])
    by_setting = defaultdict(list)
    for job in jobs:
        by_setting[repr([job.values.get(key) for key in keys])].append(job)  # a value may be a list
    settings = list(by_setting.values())
    spreads = [
        {
            name: Spread.of(job.scores.get(name) for job in each if job.status == "finished")
            for name in metrics
        }
        for each in settings
    ]
    # A mean over other folds, as where one has failed, is not ranked with the rest.
    problems = [frozenset(job.problem for job in each if job.problem) for each in settings]
    means = [each[metric].mean for each in spreads]
    records = []
    cells = []
    for index, rank in _ranking(list(zip(problems, means, strict=True)), sign).items():
        values = {key: settings[index][0].values.get(key) for key in keys}
        lead = spreads[index][metric]
        planned = len(settings[index])
        records.append(
            {"rank": rank, **values, "count": lead.runs, "jobs": planned, **spread_columns(spreads[index])}
        )
        cells.append([rank, *map(_as_typed, values.values()), f"{lead.runs} of {planned}", str(lead)])
    write_records(file, records)
    table = console.table(["rank", *keys, "finished", metric], cells)
    log.info(
        "\nAs mean ± SD over %s:\n%s\n\nGroups: %s", ", ".join(sorted(set(swept) - set(keys))), table, file
    )


def _as_typed(value: object) -> object:
    return f"{value:.4g}" if isinstance(value, float) else value
