"""`report.html`: one file with the tables, the curves and the pictures, which loads nothing and runs no script."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jinja2

from taskzoo.commands.compare import pictures
from taskzoo.commands.compare.groups import Group
from taskzoo.commands.compare.pairing import Metric
from taskzoo.commands.compare.runs import Run
from taskzoo.engine.run import console
from taskzoo.errors import UserError
from taskzoo.io.files import atomic_write

log = logging.getLogger(__name__)

GROUPS_PICTURED = 4


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    notes: Sequence[str] = ()


class Cell(NamedTuple):
    caption: str
    picture: str | None


@dataclass(frozen=True)
class Gallery:
    """Rows of pictures by their titles, with one cell for each run."""

    title: str
    rows: dict[str, list[Cell]]
    notes: Sequence[str] = ()


def galleries(
    groups: Sequence[Group], metric: Metric, worst: int, config_dirs: Sequence[Path]
) -> list[Gallery]:
    """Picture one run of each group, where it scored the same samples as the first run."""
    runs = _pictured(groups, metric.name)
    notes = [f"Shown: {', '.join(f'{label} ({run.name})' for label, run in runs.items())}."]
    if len(runs) < len(groups):
        notes.append(
            f"At most {GROUPS_PICTURED} are shown, and only those that scored the first one's samples."
        )
    previews = {label: pictures.last_previews(run) for label, run in runs.items()}
    titles = dict.fromkeys(title for each in previews.values() for title in each)
    rows = {title: [Cell(label, each.get(title)) for label, each in previews.items()] for title in titles}
    return [Gallery("The same samples", rows, notes), _worst_cases(runs, metric, worst, config_dirs)]


def _pictured(groups: Sequence[Group], metric: str) -> dict[str, Run]:
    def scored(run: Run) -> object:
        return run.scoring.get("fingerprint"), run.samples(metric).keys()

    wanted = scored(groups[0].runs[0])
    if len(groups) == 1:
        groups = [Group(f"run {number}", [run]) for number, run in enumerate(groups[0].runs, start=1)]
    chosen = {
        group.label: next((run for run in group.runs if scored(run) == wanted), None) for group in groups
    }
    return dict([(label, run) for label, run in chosen.items() if run][:GROUPS_PICTURED])


def _worst_cases(runs: dict[str, Run], metric: Metric, count: int, config_dirs: Sequence[Path]) -> Gallery:
    scores = {label: run.samples(metric.name) for label, run in runs.items()}
    totals = {name: sum(each[name].score for each in scores.values()) for name in next(iter(scores.values()))}
    names = sorted(totals, key=totals.__getitem__, reverse=not metric.is_maximised)[:count]
    notes = [f"The samples with the worst {metric.name}, on average over the runs shown."]
    rows: dict[str, list[Cell]] = {name: [] for name in names}
    for label, run in runs.items() if names else ():
        try:
            drawn = pictures.draw_samples(run, names, config_dirs)
        except UserError as error:
            notes.append(f"The worst cases of {run.name} are not drawn: {error}")
            log.warning("%s", notes[-1])
            drawn = {}
        for name in names:
            caption = f"{label}: {metric.name} {console.number(scores[label][name].score)}"
            rows[name].append(Cell(caption, drawn.get(name)))
    return Gallery("The worst cases", rows, notes)


def write_report(
    file: Path, title: str, tables: Sequence[Table], curves: Path | None, shown: Sequence[Gallery]
) -> None:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["cell"] = console.number
    template = environment.from_string(
        resources.files(__package__).joinpath("report.html").read_text("utf-8")
    )
    page = template.render(
        title=title, tables=tables, curves=curves and pictures.embedded(curves.read_bytes()), galleries=shown
    )
    with atomic_write(file) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="backslashreplace")
