"""`metrics.csv`, with one row per logged step, and its plot."""

import csv
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from taskzoo.io.files import atomic_write

Row = dict[str, float]
MOST_PANELS = 9


def read_history(path: Path) -> list[Row]:
    if not path.is_file():
        return []
    text = path.read_text(encoding="utf-8")
    lines = text[: text.rfind("\n") + 1].splitlines()  # a kill may have cut the last row short
    return [{key: float(cell) for key, cell in row.items() if key and cell} for row in csv.DictReader(lines)]


class History:
    def __init__(self, path: Path, keep_through: int = -1) -> None:
        """Rows after step `keep_through` are dropped: a resumed run writes them again."""
        self.path = path
        self.rows = [row for row in read_history(path) if row["step"] <= keep_through]
        self.columns = list(dict.fromkeys(["step", *(key for row in self.rows for key in row)]))
        self._rewrite()

    def add(self, step: int, values: Mapping[str, float]) -> None:
        new_columns = [key for key in values if key not in self.columns]
        self.columns += new_columns
        if self.rows and self.rows[-1]["step"] == step:
            self.rows[-1] |= values
            self._rewrite()
            return
        self.rows.append({"step": step, **values})
        if new_columns:
            self._rewrite()
            return
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.writer(file).writerow(self._cells(self.rows[-1]))

    def _cells(self, row: Row) -> list[object]:
        return [int(row["step"]), *(row.get(column, "") for column in self.columns[1:])]

    def _rewrite(self) -> None:
        with (
            atomic_write(self.path, durable=False) as temporary,
            temporary.open("w", newline="", encoding="utf-8") as file,
        ):
            csv.writer(file).writerows([self.columns, *map(self._cells, self.rows)])


def plot_curves(
    path: Path,
    runs: Mapping[str, Sequence[Row]],
    keys: Sequence[str],
    baseline: Mapping[str, float] | None = None,
) -> None:
    """Save one panel per key, with one line per run and the baseline dashed."""
    from matplotlib.figure import Figure

    present = {key for rows in runs.values() for row in rows for key in row}
    keys = [key for key in dict.fromkeys(keys) if key in present][:MOST_PANELS]
    if not keys:
        return
    columns = min(3, len(keys))
    rows_of_panels = math.ceil(len(keys) / columns)
    legend_height = 0.22 * len(runs) if len(runs) > 1 else 0
    height = 3 * rows_of_panels + legend_height
    figure = Figure(figsize=(4.2 * columns, height))
    figure.subplots_adjust(0.075, (0.5 + legend_height) / height, 0.98, 1 - 0.35 / height, 0.3, 0.45)
    for index, key in enumerate(keys, start=1):
        axes = figure.add_subplot(rows_of_panels, columns, index, title=key, xlabel="step")
        axes.locator_params(nbins=4)
        for label, rows in runs.items():
            steps, values = ([row[name] for row in rows if key in row] for name in ("step", key))
            axes.plot(
                steps,
                values,
                marker="." if len(steps) < 30 else "",
                label=label.replace("$", r"\$") if index == 1 else None,
            )
        if key.startswith("val/") and (level := (baseline or {}).get(key.removeprefix("val/"))) is not None:
            axes.legend([axes.axhline(level, color="grey", linestyle="--")], ["baseline"], frameon=False)
    if len(runs) > 1:
        figure.legend(loc="lower center", fontsize="small", frameon=False)
    with atomic_write(path, durable=False) as temporary:
        figure.savefig(temporary, dpi=90)
