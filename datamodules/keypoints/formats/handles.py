"""Curves in the formats that hold points only. There a curve is a row of points to drag: NAME@01, NAME@02, ..."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from taskzoo.datamodules.keypoints.labels import KeypointItem, Schema, Stroke

#: Enough to keep a ventricle's volume within half a percent.
COUNT = 21
HANDLE = re.compile(r"(.+)@\d\d", re.DOTALL)


def handles_of(curve: str) -> list[str]:
    return [f"{curve}@{number:02d}" for number in range(1, COUNT + 1)]


def join_handles(items: list[KeypointItem], schema: Schema, points: Collection[str]) -> list[KeypointItem]:
    """Turn each row of handles into its curve, in the items and in `schema`. Names among `points` stay points."""
    found = defaultdict(list)
    for name in schema.names:
        if (match := HANDLE.fullmatch(name)) and name not in points:
            found[match[1]].append(name)
    rows = {curve: sorted(names) for curve, names in found.items() if len(names) > 2}
    if not rows:
        return items
    curve_of = {name: curve for curve, names in rows.items() for name in names}
    schema.names[:] = dict.fromkeys(curve_of.get(name, name) for name in schema.names)
    schema.curves.update(rows)
    return [_joined(item, rows) for item in items]


def _joined(item: KeypointItem, rows: Mapping[str, Sequence[str]]) -> KeypointItem:
    """A spline runs through the handles that are left. With fewer than two, the curve is unlabelled."""
    labels = dict(item.all_labels())
    for curve, names in rows.items():
        handles = [labels.pop(name) for name in names if name in labels]
        if len(placed := [strokes[0].points for strokes in handles if strokes]) > 1:
            labels[curve] = (Stroke(np.concatenate(placed)),)
        elif handles and not placed:
            labels[curve] = ()
    return replace(item, labels=labels)
