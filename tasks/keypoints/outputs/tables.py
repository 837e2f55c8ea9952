"""Writes labels.json in Unity's format, and the tables of points, lengths and curves."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from taskzoo.core.outputs import OutputFolder
from taskzoo.io.files import atomic_write
from taskzoo.io.text import write_csv
from taskzoo.measures import cardiac
from taskzoo.tasks.keypoints.findings import Findings, Length, Namer, decimals
from taskzoo.tasks.keypoints.outputs.results import Result, place_of

CURVES = "curves.csv"

Row = list[Any]
#: A peak's x and y are written with two decimals, and its confidence with three.
PEAK_SCALES = np.array([100.0, 100, 1000])


def write_tables(folder: OutputFolder, results: Sequence[Result], namer: Namer) -> None:
    """Only stills go into labels.json, since it is read back as training data."""
    entries = {
        "#".join(filter(None, (result.name(row), result.individual(row)))): _entry(
            result, findings, folder.root
        )
        for result in results
        if not result.is_video
        for row, findings in enumerate(result)
    }
    write_json(folder.path("labels.json"), entries)

    write_table(folder.path("keypoints.csv"), ("keypoint", "x", "y", "confidence"), results, _point_rows)
    write_table(folder.path("lengths.csv"), ("length", "value", "unit", "confidence"), results, _length_rows)
    if namer.curves:
        header = ("curve", "x", "y", "confidence", "x_mm", "y_mm", "length", "unit")
        write_table(folder.path(CURVES), header, results, _curve_rows)


def write_table(
    path: Path,
    header: Sequence[str],
    results: Sequence[Result],
    rows_of: Callable[[Result, int], Iterable[Row]],
) -> None:
    """Write the cells that `rows_of` gives for each object, between the columns that say whose they are, and when."""
    whose = ["image", "individual"] if any(each.individuals is not None for each in results) else ["image"]
    when = ["frame", "seconds"] if any(each.is_video for each in results) else []

    def rows() -> Iterator[Row]:
        for result in results:
            seconds = result.seconds.tolist()
            for row, place in enumerate(result.places.tolist()):
                names = [result.name(row), result.individual(row)][: len(whose)]
                times: Row = [None] * len(when)
                if result.is_video:
                    times = [result.frames[place], rounded(seconds[place], 6)]
                yield from ([*names, *cells, *times] for cells in rows_of(result, row))

    write_csv(path, (*whose, *header, *when), rows())


def write_json(path: Path, contents: Any) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(json.dumps(contents, indent=1), encoding="utf-8")


def _point_rows(result: Result, row: int) -> Iterator[Row]:
    """Read the peaks directly, since building `Findings` for a frame takes longer than decoding the frame."""
    peaks = np.rint(result.peaks[row] * PEAK_SCALES) / PEAK_SCALES
    cells = peaks.astype(object)
    cells[np.isnan(peaks)] = None
    for name, values in zip(result.namer.names, cells.tolist(), strict=True):
        if name not in result.namer.curves:
            yield [name, *values]


def _curve_rows(result: Result, row: int) -> Iterator[Row]:
    for name, curve in result.traced(row).items():
        spacing = result.scale.along(curve.points)
        is_found = curve.reaches(result.namer.min_confidence) and len(curve.points) > 1
        length = cardiac.curve_length(curve.points * (spacing or 1)) if is_found else math.nan
        of_curve = [rounded(length), "mm" if spacing else "px"]
        confidence = rounded(curve.confidence, 3)
        in_px = curve.points.round(2).tolist() if np.isfinite(curve.points).all() else [[None, None]]
        in_mm = (
            (curve.points * spacing).round(decimals(min(spacing))).tolist() if spacing and is_found else ()
        )
        for position, scaled in zip_longest(in_px, in_mm, fillvalue=(None, None)):
            yield [name, *position, confidence, *scaled, *of_curve]


def _length_rows(result: Result, row: int) -> Iterator[Row]:
    lengths = result.findings(row).lengths if result.namer.lengths else {}
    return ([name, *_length_entry(length).values()] for name, length in lengths.items())


def _entry(result: Result, findings: Findings, root: Path) -> dict[str, Any]:
    height, width = result.medium.size
    return {
        "labels": {name: _label(name, findings, result.namer) for name in findings.shapes},
        "lengths": {name: _length_entry(length) for name, length in findings.lengths.items()},
        "file": place_of(result.file, root),
        "width": width,
        "height": height,
    } | ({"upright": True} if result.medium.orientation > 1 else {})


def _label(name: str, findings: Findings, namer: Namer) -> dict[str, str]:
    points, confidence = findings.shapes[name]
    if name not in findings.found:
        return {"type": "blurred", "y": "", "x": "", "conf": f"{confidence:.3f}"}
    x, y = (" ".join(f"{value:.2f}" for value in values) for values in points.T)
    return {"type": "curve" if name in namer.curves else "point", "y": y, "x": x, "conf": f"{confidence:.3f}"}


def _length_entry(length: Length) -> dict[str, Any]:
    value = None if length.value is None else rounded(length.value)
    return {"value": value, "unit": length.unit, "conf": rounded(length.confidence, 3)}


def rounded(value: float, digits: int | None = None) -> float | None:
    """Return a table's cell, which is blank for NaN. Without `digits`, it has those that suit a measure."""
    return None if math.isnan(value) else round(float(value), decimals(value) if digits is None else digits)
