"""`metrics.csv`, with one row per logged step, and its plot."""

import csv
import io
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from taskzoo.engine.run.console import printable
from taskzoo.io.files import atomic_write

Row = dict[str, float]
MOST_PANELS = 9


def read_history(path: Path) -> list[Row]:
    if not path.is_file():
        return []
    text = path.read_bytes().decode(errors="replace")
    lines = io.StringIO(text[: text.rfind("\n") + 1], newline="")  # a kill may have cut the last row short
    return [{key: float(cell) for key, cell in row.items() if key and cell} for row in csv.DictReader(lines)]


class History:
    def __init__(self, path: Path, keep_through: int = -1) -> None:
        """Rows after step `keep_through` are dropped: a resumed run writes them again."""
        self.path = path
        self._rows = {int(row["step"]): row for row in read_history(path) if row["step"] <= keep_through}
        self.columns = list(dict.fromkeys(["step", *(key for row in self.rows for key in row)]))
        self.last_step = max(self._rows, default=0)
        self._rewrite()

    @property
    def rows(self) -> list[Row]:
        return [self._rows[step] for step in sorted(self._rows)]

    def add(self, step: int, values: Mapping[str, float]) -> None:
        """Values for a step that has a row already join that row."""
        new_columns = [key for key in values if key not in self.columns]
        self.columns += new_columns
        if step not in self._rows:
            self._last_row_at = self.path.stat().st_size
        self._rows[step] = self._rows.get(step, {}) | dict(values) | {"step": step}
        if new_columns or step < self.last_step:
            self.last_step = max(step, self.last_step)
            self._rewrite()
            return
        self.last_step = step
        with self.path.open("r+b") as file:  # only the last row, as the file may be long
            file.seek(self._last_row_at)
            file.write(self._line(self._cells(self._rows[step])))
            file.truncate()

    def _cells(self, row: Row) -> list[object]:
        return [int(row["step"]), *(row.get(column, "") for column in self.columns[1:])]

    @staticmethod
    def _line(cells: Sequence[object]) -> bytes:
        csv.writer(text := io.StringIO()).writerow(cells)
        return text.getvalue().encode()

    def _rewrite(self) -> None:
        lines = [self._line(self.columns), *(self._line(self._cells(row)) for row in self.rows)]
        self._last_row_at = sum(map(len, lines[:-1]))
        with atomic_write(self.path, durable=False) as temporary:
            temporary.write_bytes(b"".join(lines))


def plot_curves(
    path: Path,
    runs: Mapping[str, Sequence[Row]],
    keys: Sequence[str],
    baselines: Mapping[str, Mapping[str, float]] | None = None,
    groups: Sequence[str] | None = None,
) -> None:
    """Save one panel per key, with one line per run and the first baseline dashed. Runs of a group share a colour."""
    import matplotlib

    # Users' names are no formulas, and a letter that the font lacks is drawn as a box.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        _plot(path, runs, keys, baselines or {}, groups or list(runs))


def _plot(
    path: Path,
    runs: Mapping[str, Sequence[Row]],
    keys: Sequence[str],
    baselines: Mapping[str, Mapping[str, float]],
    groups: Sequence[str],
) -> None:
    from matplotlib.figure import Figure

    present = {key for rows in runs.values() for row in rows for key in row}
    keys = [key for key in dict.fromkeys(keys) if key in present][:MOST_PANELS]
    if not keys:
        return
    colours = {group: f"C{number}" for number, group in enumerate(dict.fromkeys(groups))}
    baseline_name, baseline = next(iter(baselines.items()), ("", {}))
    columns = min(3, len(keys))
    rows_of_panels = math.ceil(len(keys) / columns)
    legend_height = 0.22 * len(runs) if len(runs) > 1 else 0
    height = 3 * rows_of_panels + legend_height
    figure = Figure(figsize=(4.2 * columns, height))
    figure.subplots_adjust(0.075, (0.5 + legend_height) / height, 0.98, 1 - 0.35 / height, 0.3, 0.45)
    for index, key in enumerate(keys, start=1):
        axes = figure.add_subplot(rows_of_panels, columns, index)
        # Fixed places spare Matplotlib from measuring every tick label, which takes longer than drawing.
        axes.set_title(printable(key), y=1)
        axes.set_xlabel("step")
        axes.xaxis.set_label_coords(0.5, -0.13)
        axes.yaxis.set_label_coords(0, 0.5)
        axes.locator_params(nbins=4)
        for (label, rows), group in zip(runs.items(), groups, strict=True):
            steps, values = ([row[name] for row in rows if key in row] for name in ("step", key))
            axes.plot(
                steps,
                values,
                color=colours[group],
                marker="." if len(steps) < 30 else "",
                label=label if index == 1 else None,
            )
        if key.startswith("val/") and (level := baseline.get(key.removeprefix("val/"))) is not None:
            axes.legend([axes.axhline(level, color="grey", linestyle="--")], [baseline_name], frameon=False)
    if len(runs) > 1:
        figure.legend(loc="lower center", fontsize="small", frameon=False)
    with atomic_write(path, durable=False) as temporary:
        figure.savefig(temporary, dpi=90)
