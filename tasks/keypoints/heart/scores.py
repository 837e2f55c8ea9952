"""Compares chambers with their labels: each frame's size, and each cine's figures."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from taskzoo.datamodules.keypoints.batch import KeypointBatch
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.measures.cardiac import MM3_PER_ML
from taskzoo.measures.cines import Figures, Size
from taskzoo.metrics.keypoints import Agreement, Pairs, Row, pairs_in
from taskzoo.tasks.keypoints.heart.chambers import Chamber
from taskzoo.tasks.keypoints.prediction import KeypointPrediction

#: The name and unit of each field of `Size`, with and without a spacing, and of each field of `Figures`.
IN_MM = [("area", "mm2"), ("wall", "mm"), ("volume", "ml"), ("diameter", "mm")]
IN_PX = [("area", "px2"), ("wall", "px"), ("volume", "px3"), ("diameter", "px")]
FIGURES = [("edv", "ml"), ("esv", "ml"), ("ef", "percent"), ("strain", "percent"), ("fs", "percent")]


@dataclass(frozen=True)
class ChamberScorer:
    """Unsure answers count too, as they do for lengths."""

    chambers: Mapping[str, Chamber]
    names: Sequence[str]
    lengths: Mapping[str, Sequence[str]]

    def build_metrics(self) -> dict[str, Metric]:
        return {"chambers": Agreement(self.compare)} if self.chambers else {}

    def update(self, metrics: Mapping[str, Metric], batch: KeypointBatch, found: KeypointPrediction) -> None:
        if self.chambers:
            metrics["chambers"].update(list(self._rows(batch, found)))

    def rows(self, batch: KeypointBatch, found: KeypointPrediction) -> dict[str, Tensor]:
        rows = list(self._rows(batch, found)) if self.chambers else [{}]
        return {key: torch.tensor([row[key] for row in rows], dtype=torch.float64) for key in rows[0]}

    def _rows(self, batch: KeypointBatch, found: KeypointPrediction) -> Iterator[Row]:
        arrays = (
            each.detach().double().cpu().numpy() for each in (batch.spacing, batch.points, found.points)
        )
        for truth, traced, spacing, labelled, points in zip(batch.truth, found.curves, *arrays, strict=True):
            row = {"cine": math.nan if truth.cine is None else truth.cine}
            in_mm = not np.isnan(spacing).any()
            scale = spacing if in_mm else np.ones(2)
            for name, chamber in self.chambers.items():
                label = truth.shapes.get(chamber.contour or "", [None])[0]
                answer = None if label is None else traced[chamber.contour or ""].points
                true = self._size(chamber, label, labelled, scale)
                predicted = np.where(np.isnan(true), math.nan, self._size(chamber, answer, points, scale))
                values = np.array([predicted, predicted - true])
                blank = np.full_like(values, math.nan)
                row |= _cells(name, IN_MM, values if in_mm else blank)
                row |= _cells(name, IN_PX, blank if in_mm else values * (1, 1, MM3_PER_ML, 1))
            yield row

    def _size(self, chamber: Chamber, contour: Array | None, points: Array, scale: Array) -> Array:
        ends = points[[self.names.index(end) for end in self.lengths.get(chamber.diameter or "", ())]]
        diameter = math.hypot(*(ends[1] - ends[0]) * scale) if len(ends) else math.nan
        if contour is None or len(contour) < 2 or not np.isfinite(contour).all():
            return np.array(Size(diameter_mm=diameter), np.float64)
        return np.array(Size.of(contour * scale, diameter), np.float64)

    def compare(self, rows: Sequence[Row]) -> Pairs:
        """Return the figures of each cine and the sizes in each frame, given the rows of all samples."""
        pairs: Pairs = {}
        for name, chamber in self.chambers.items():
            of_cines = [row for sizes in (IN_MM, IN_PX) for row in _cine_rows(name, chamber, rows, sizes)]
            pairs |= pairs_in(of_cines, _named(name, FIGURES))
            # The diameter is left out, as it is scored among the lengths.
            pairs |= pairs_in(rows, _named(name, [*IN_MM[:3], *IN_PX[:3]]))
        return pairs


def _cine_rows(
    name: str, chamber: Chamber, rows: Sequence[Row], measures: Sequence[tuple[str, str]]
) -> Iterator[Row]:
    """Take the frames with the largest and the smallest label of each cine for its end-diastole and end-systole."""
    frames = defaultdict(list)
    for row in rows:
        predicted = Size(*(row[f"{name}_{measure}_{unit}"] for measure, unit in measures))
        true = Size(
            *np.subtract(predicted, [row[f"{name}_{measure}_bias_{unit}"] for measure, unit in measures])
        )
        extent = true.volume_ml if chamber.contour else true.diameter_mm
        if not math.isnan(row["cine"] + extent):
            frames[row["cine"]].append((extent, predicted, true))
    for es, *_, ed in (sorted(each) for each in frames.values() if len(each) > 1):
        both = map(Figures.between, ed[1:], es[1:])
        answer, label = np.array([each if measures is IN_MM else each.without_scale() for each in both])
        answer = np.nan_to_num(answer)  # a contour without any extent must not escape its score
        yield _cells(name, FIGURES, np.array([answer, answer - label]))


def _named(chamber: str, measures: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(f"{chamber}_{measure}", unit) for measure, unit in measures]


def _cells(chamber: str, measures: Sequence[tuple[str, str]], values: Array) -> dict[str, float]:
    """`values` has a row of the predicted measures, and one of their differences from the labels."""
    cells: dict[str, float] = {}
    for (name, unit), (value, bias) in zip(_named(chamber, measures), values.T.tolist(), strict=True):
        cells |= {f"{name}_{unit}": value, f"{name}_bias_{unit}": bias}
    return cells
