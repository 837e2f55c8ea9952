"""Compares finished runs, and writes the tables, the curves and the report."""

import logging
from collections.abc import Sequence
from pathlib import Path

from taskzoo.commands.compare.groups import Group, differing_keys, group_runs
from taskzoo.commands.compare.pairing import Difference, Metric, differences
from taskzoo.commands.compare.report import Table, galleries, write_report
from taskzoo.commands.compare.runs import TRAINED, Run, read_runs
from taskzoo.commands.repeats import Spread, spread_columns
from taskzoo.core.outputs import OutputFolder
from taskzoo.engine.run import console
from taskzoo.engine.run.history import plot_curves, read_history
from taskzoo.errors import UserError, check_choice
from taskzoo.io.files import OUTPUT_MARKER
from taskzoo.io.text import write_records

log = logging.getLogger(__name__)

OUTPUTS = ("summary.csv", "differences.csv", "comparison.png", "report.html")
RUNS_PLOTTED = 30
KEYS_PRINTED = 8


def compare(
    paths: Sequence[Path],
    output: Path,
    metric: str | None = None,
    worst: int = 4,
    overwrite: bool = False,
    config_dirs: Sequence[Path] = (),
) -> None:
    runs = read_runs(paths)
    folder = _output_folder(output, overwrite, runs)
    chosen = _choose_metric(runs, metric)
    groups = group_runs(runs, chosen.name)
    title = f"task {runs[0].result['task']} | {len(runs)} runs in {len(groups)} group(s) | by {chosen.name}"
    console.announce(title)
    keys = differing_keys(runs)
    metrics = list(dict.fromkeys([chosen.name, *(name for run in runs for name in run.metrics)]))
    found = differences(groups, chosen)
    tables = [_differences_table(found, chosen), _scores_table(groups, metrics), _keys_table(groups, keys)]
    # A terminal shows the last lines, so the verdict comes last there.
    for table in (_main_keys_table(groups, keys), tables[1], tables[0]):
        lines = [console.table(table.header, table.rows)] if table.rows else []
        log.info("\n%s\n%s", table.title, "\n".join([*lines, *(f"  {note}" for note in table.notes)]))
    shown = galleries(groups, chosen, worst, config_dirs)

    if not (output.is_dir() and any(output.iterdir())):  # never hide a user's own folder from readers
        folder.path(OUTPUT_MARKER).touch()
    write_records(folder.path("summary.csv"), [_summary_row(group, keys, metrics) for group in groups])
    write_records(folder.path("differences.csv"), [_difference_row(each, chosen) for each in found])
    curves = _plot(folder.path("comparison.png"), groups, chosen)
    write_report(folder.path("report.html"), title, [*tables, _runs_table(groups, chosen)], curves, shown)
    log.info("\nReport: %s", output / "report.html")


def _output_folder(output: Path, overwrite: bool, runs: Sequence[Run]) -> OutputFolder:
    if output.is_file():
        raise UserError(f"output: {output} is a file. Name a folder.")
    if any(output.resolve() in (run.folder.resolve(), run.folder.resolve().parent) for run in runs):
        raise UserError(f"output: {output} holds runs that are compared. Choose a new folder.")
    folder = OutputFolder(output, overwrite)
    for name in OUTPUTS:
        folder.check(name)
    return folder


def _choose_metric(runs: Sequence[Run], asked: str | None) -> Metric:
    """Return the metric that was asked for, or else the one that picked the first run's best checkpoint."""
    monitors = [run.result["monitor"] for run in runs if "monitor" in run.result]
    leads = [run.scoring["lead_metric"] for run in runs if run.scoring]
    name = asked or next(iter([*(each["metric"] for each in monitors), *leads, *runs[0].metrics]))
    check_choice("metric", name, dict.fromkeys(each for run in runs for each in run.metrics))
    if modes := [each["mode"] for each in monitors if each["metric"] == name]:
        return Metric(name, modes[0] == "max")
    if not leads:
        raise UserError(
            f"These runs do not say whether a higher {name} is better. Run eval on one of them again."
        )
    return Metric(name, any(name in run.scoring.get("higher_is_better", ()) for run in runs))


def _differences_table(found: Sequence[Difference], metric: Metric) -> Table:
    def interval(mean: float | None, half: float | None) -> str:
        return "" if mean is None or half is None else f"{mean - half:+.3g} to {mean + half:+.3g}"

    rows = [
        [
            f"{each.other} - {each.reference}",
            None if each.mean is None else f"{each.mean:+.3g}",
            interval(each.mean, each.over_sources),
            interval(each.mean, each.with_seeds),
            each.samples,
            each.sources,
            each.verdict,
        ]
        for each in found
    ]
    remarks: dict[str, list[str]] = {}
    for each in found:
        for remark in each.remarks:
            remarks.setdefault(remark, []).append(each.other)
    notes = [f"{', '.join(others)}: {remark}" for remark, others in remarks.items()]
    if not found:
        notes.append(
            "No two of these runs scored the same samples, so they are not comparable with each other."
        )
    header = ["", metric.name, "95% over sources", "95% with seeds", "samples", "sources", "verdict"]
    direction = "higher" if metric.is_maximised else "lower"
    return Table(f"Paired differences in {metric.name} ({direction} is better)", header, rows, notes)


def _scores_table(groups: Sequence[Group], metrics: Sequence[str]) -> Table:
    rows: list[Sequence[object]] = [
        [name, *(str(group.spread(name)) for group in groups)] for name in metrics
    ]
    baselines = (
        Spread.of(run.result.get("baseline", {}).get(metrics[0]) for run in each.runs) for each in groups
    )
    rows.append([f"strongest baseline's {metrics[0]}", *map(str, baselines)])
    rows.append(["runs", *(len(group.runs) for group in groups)])
    if len({run.step for group in groups for run in group.runs}) > 1:
        rows.append(
            ["step", *(", ".join(dict.fromkeys(str(run.step) for run in each.runs)) for each in groups)]
        )
    notes = [
        f"{run.name} is not counted: it is a copy or a rerun of one of {group.label}'s runs, not another seed."
        for group in groups
        for run in group.reruns
    ]
    header = ["", *(group.label for group in groups)]
    return Table("Scores, as mean ± SD over a group's runs", header, rows, notes)


def _keys_table(groups: Sequence[Group], keys: Sequence[str]) -> Table:
    rows = [[key, *(group.values(key) for group in groups)] for key in keys]
    return Table(
        "Keys that differ", ["", *(group.label for group in groups)], rows, () if rows else ["None."]
    )


def _main_keys_table(groups: Sequence[Group], keys: Sequence[str]) -> Table:
    """Two models differ in dozens of keys. Those that were typed say the most, and are kept first."""
    typed = [
        each.partition("=")[0].lstrip("+~") for group in groups for run in group.runs for each in run.typed
    ]
    telling = {*typed, *(f"{key}.name" for key in typed), *(f"{key}._target_" for key in typed)}
    ranked = sorted(keys, key=lambda key: key.removeprefix(TRAINED) not in telling)
    table = _keys_table(groups, ranked[:KEYS_PRINTED])
    rest = len(ranked[KEYS_PRINTED:])
    return table._replace(notes=[f"{rest} more are in the report."]) if rest else table


def _runs_table(groups: Sequence[Group], metric: Metric) -> Table:
    rows = [
        [
            group.label,
            run.name,
            run.step,
            run.metrics.get(metric.name),
            run.result.get("best", {}).get("metrics", {}).get(metric.name),
            run.result.get("samples"),
            run.result.get("seconds_per_step"),
        ]
        for group in groups
        for run in (*group.runs, *group.reruns)
    ]
    header = ["group", "run", "step", metric.name, "that of best.ckpt", "samples", "seconds a step"]
    note = "A training run is compared by its last checkpoint, since the best one was picked on these very samples."
    return Table("Runs", header, rows, [note])


def _summary_row(group: Group, keys: Sequence[str], metrics: Sequence[str]) -> dict[str, object]:
    return {
        "group": group.label,
        **{key: group.cell(key) for key in keys},
        "count": len(group.runs),
        **spread_columns({name: group.spread(name) for name in metrics}),
        "runs": "; ".join(run.name for run in group.runs),
    }


def _difference_row(difference: Difference, metric: Metric) -> dict[str, object]:
    return {"metric": metric.name, **vars(difference), "remarks": " ".join(difference.remarks)}


def _plot(file: Path, groups: Sequence[Group], metric: Metric) -> Path | None:
    """Draw each run in its group's colour. An evaluation shows the curves of the run that its weights are from."""
    pairs = [(group.label, run) for group in groups for run in group.runs][:RUNS_PLOTTED]
    curves = {
        f"{label}: {run.name}": read_history(run.weights.parent.parent / "metrics.csv")
        for label, run in pairs
    }
    file.unlink(missing_ok=True)
    colours = [label for label, _ in pairs] if len(groups) > 1 else None
    plot_curves(file, curves, [f"val/{metric.name}", "train/loss", "val/loss"], groups=colours)
    return file if file.exists() else None
