"""`samples.csv`, with each scored sample's source and scores, and what tells whether two such tables compare."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from taskzoo.core.items import Item
from taskzoo.core.scoring import Scores
from taskzoo.core.task import AnyTask
from taskzoo.core.task.optional import lead_metric_of
from taskzoo.engine.run.progress import RunProgress
from taskzoo.io.text import write_records

SAMPLES_FILE = "samples.csv"

Row = Mapping[str, Any]


def with_sources(rows: Sequence[Row], items: Sequence[Item]) -> list[Row]:
    """Add to each row the photo, video or scene that its sample is from."""
    sources = {item.name: item.source for item in items}
    return [{**row, "source": sources.get(row["name"], row["name"])} for row in rows]


def write_samples(folder: Path, rows: Sequence[Row]) -> None:
    write_records(folder / SAMPLES_FILE, rows)


def describe_scoring(
    task: AnyTask, arguments: Mapping[str, Any], fingerprint: str, scores: Scores | RunProgress
) -> dict[str, Any]:
    """Return what `compare` must know of these scores, so that it needs neither the task's code nor its data."""
    return {
        "fingerprint": fingerprint,
        "inputs": scores.inputs,
        "definitions": scores.definitions,
        "lead_metric": lead_metric_of(task, arguments),
        "higher_is_better": [name for name in scores.metrics if task.maximises(name)],
        "baseline_name": task.baseline_name,
        "baseline_is_fitted": task.baseline_samples > 0,
    }
