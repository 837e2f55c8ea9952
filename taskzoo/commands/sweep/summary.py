"""The ranked table and the comparison plot of a sweep."""

import logging
from pathlib import Path
from typing import Any

from taskzoo.commands.sweep.folders import JOB_FILE
from taskzoo.engine.run import console
from taskzoo.engine.run.folder import RunFolder
from taskzoo.engine.run.history import plot_curves, read_history
from taskzoo.io.text import write_csv

log = logging.getLogger(__name__)

RUNS_PLOTTED = 10


def summarise(folder: Path, sweep_id: str, metric: str, mode: str) -> list[dict[str, Any]]:
    """Print and save the jobs of this sweep, best first, and return their rows."""
    rows: list[dict[str, Any]] = []
    baseline: dict[str, float] = {}
    swept: dict[str, Any] = {}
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
        best = result.get("best", {})
        baseline = result.get("baseline") or baseline
        swept |= job["values"]
        scores = {metric: None, **best.get("metrics", {})}
        rows.append(
            {
                "job": job["job"],
                **job["values"],
                "status": status,
                "best_step": best.get("step"),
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
    columns = list(dict.fromkeys(key for row in rows for key in row))
    write_csv(
        folder / "summary.csv",
        columns,
        [["" if row.get(key) is None else row[key] for key in columns] for row in rows],
    )
    curves = {
        row["folder"]: read_history(folder / row["folder"] / "metrics.csv") for row in rows[:RUNS_PLOTTED]
    }
    plot_curves(folder / "comparison.png", curves, [f"val/{metric}", "train/loss", "val/loss"], baseline)
    shown = ["rank", "job", *swept, "status", "best_step", metric]
    cells = [[_as_typed(row.get(key)) if key in swept else row.get(key) for key in shown] for row in rows]
    log.info(
        "\nSweep, by best %s:\n%s\n\nSummary: %s", metric, console.table(shown, cells), folder / "summary.csv"
    )
    return rows


def _as_typed(value: object) -> object:
    return f"{value:.4g}" if isinstance(value, float) else value
