"""The ranked table, the table of repeats and the comparison plot of a sweep."""

import logging
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from taskzoo.commands.repeats import REPEAT_KEYS, Spread, spread_columns
from taskzoo.commands.sweep.folders import JOB_FILE
from taskzoo.engine.run import console
from taskzoo.engine.run.folder import RunFolder
from taskzoo.engine.run.history import plot_curves, read_history
from taskzoo.io.text import write_records

log = logging.getLogger(__name__)

RUNS_PLOTTED = 10


def ranked_scores(result: dict[str, Any]) -> dict[str, Any]:
    """Return a training run's best scores, or an evaluation's only ones."""
    return dict(result.get("best", result).get("metrics", {}))


def summarise(folder: Path, sweep_id: str, metric: str, mode: str) -> list[dict[str, Any]]:
    """Print and save the jobs of this sweep, best first, and return their rows."""
    rows: list[dict[str, Any]] = []
    baselines: dict[str, dict[str, float]] = {}
    swept: dict[str, Any] = {}
    metrics: dict[str, Any] = {}
    for run in (RunFolder(file.parent) for file in folder.glob(f"*/{JOB_FILE}")):
        job = run.read(JOB_FILE)
        result = run.read("result.json", {})
        if job["sweep"] != sweep_id:  # left by an earlier sweep over other values
            continue
        status = {0: "finished", 130: "interrupted", 143: "interrupted"}.get(job.get("exit_status"), "failed")
        if (
            status == "failed" and result.get("status") != "failed"
        ):  # it was refused, so these are an earlier run's
            result = {}
        baselines = result.get("baselines") or baselines
        swept |= job["values"]
        scores = {metric: None, **ranked_scores(result)}
        metrics |= scores
        rows.append(
            {
                "job": job["job"],
                **job["values"],
                "status": status,
                "best_step": result.get("best", result).get("step"),
                **scores,
                "folder": run.path.name,
            }
            | ({"error": job["error"]} if "error" in job else {})
        )
    sign = -1 if mode == "max" else 1
    rows.sort(
        key=lambda row: (
            row["status"] != "finished",
            row[metric] is None,
            sign * (row[metric] or 0),
            row["job"],
        )
    )
    rows = [{"rank": rank, **row} for rank, row in enumerate(rows, start=1)]
    if not rows:
        return rows
    write_records(folder / "summary.csv", rows)
    curves = {
        row["folder"]: read_history(folder / row["folder"] / "metrics.csv") for row in rows[:RUNS_PLOTTED]
    }
    plot_curves(folder / "comparison.png", curves, [f"val/{metric}", "train/loss", "val/loss"], baselines)
    shown = ["rank", "job", *swept, "status", "best_step", metric]
    cells = [[_as_typed(row.get(key)) if key in swept else row.get(key) for key in shown] for row in rows]
    log.info(
        "\nSweep, by best %s:\n%s\n\nSummary: %s", metric, console.table(shown, cells), folder / "summary.csv"
    )
    if swept.keys() & set(REPEAT_KEYS):
        _summarise_repeats(folder / "groups.csv", rows, list(swept), list(metrics), sign)
    return rows


def _summarise_repeats(
    file: Path, rows: list[dict[str, Any]], swept: list[str], metrics: list[str], sign: int
) -> None:
    """Print and save the mean and spread of the jobs that differ only in seed or split. `metrics[0]` ranks them."""
    keys = [key for key in swept if key not in REPEAT_KEYS]
    groups = defaultdict(list)
    for row in rows:
        groups[repr([row.get(key) for key in keys])].append(row)  # a value may be a list
    ranked = []
    for jobs in groups.values():
        finished = [job for job in jobs if job["status"] == "finished"]
        spreads = {name: Spread.of(job.get(name) for job in finished) for name in metrics}
        ranked.append(({key: jobs[0].get(key) for key in keys}, spreads, len(jobs)))
    ranked.sort(key=lambda group: math.inf if (mean := group[1][metrics[0]].mean) is None else sign * mean)
    records = []
    cells = []
    for rank, (values, spreads, planned) in enumerate(ranked, start=1):
        lead = spreads[metrics[0]]
        records.append(
            {"rank": rank, **values, "count": lead.runs, "jobs": planned, **spread_columns(spreads)}
        )
        cells.append([rank, *map(_as_typed, values.values()), f"{lead.runs} of {planned}", str(lead)])
    write_records(file, records)
    table = console.table(["rank", *keys, "finished", metrics[0]], cells)
    log.info(
        "\nAs mean ± SD over %s:\n%s\n\nGroups: %s", ", ".join(sorted(set(swept) - set(keys))), table, file
    )


def _as_typed(value: object) -> object:
    return f"{value:.4g}" if isinstance(value, float) else value
