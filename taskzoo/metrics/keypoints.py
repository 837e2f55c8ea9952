"""Scores of points, curves and lengths against their labels, in source pixels or millimetres."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from taskzoo.core.distributed import gather_objects
from taskzoo.datamodules.keypoints.labels import Array, points_along

UNITS = ("mm", "px")

T = TypeVar("T")

#: One sample's scores. A measure has two: `NAME_UNIT` as predicted, and `NAME_bias_UNIT`, predicted minus true.
Row = Mapping[str, float]
#: By a measure's name and unit: the predicted values, and their differences from the labels.
Pairs = dict[tuple[str, str], Array]


class _Sums(Metric):
    """Adds up a table in float64, so that no score depends on how the samples were batched."""

    full_state_update = False
    sums: Tensor

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(rows, columns, dtype=torch.float64), dist_reduce_fx="sum")

    def add(self, counted: Tensor, *values: Tensor) -> None:
        """Add the count and each of `values` (all N x columns) where `counted` is true."""
        rows = torch.stack([torch.ones_like(counted), *(each.double() for each in values)])
        self.sums += torch.where(counted, rows, 0).sum(1)


class Collected(Metric, Generic[T]):
    """Keeps Python objects, for a score that needs those of all ranks at once. Metric states hold only tensors."""

    full_state_update = False

    def __init__(self) -> None:
        super().__init__(sync_on_compute=False, compute_with_cache=False)
        self.collected: list[T] = []

    def reset(self) -> None:
        super().reset()
        self.collected = []

    def of_all_ranks(self) -> list[T]:
        return [each for of_rank in gather_objects(self.collected) for each in of_rank]


class Distances(_Sums):
    """The mean distance over all labels as `key`, and for each name as `key/name`."""

    def __init__(self, key: str, names: Sequence[str]) -> None:
        super().__init__(2, len(names))
        self.key = key
        self.names = names

    def update(self, labelled: Tensor, distances: Tensor) -> None:
        self.add(labelled, distances)

    def compute(self) -> dict[str, Tensor]:
        counts, totals = self.sums
        scores = {self.key: totals.sum() / counts.sum()} if counts.any() else {}
        return scores | {
            f"{self.key}/{name}": totals[n] / counts[n] for n, name in enumerate(self.names) if counts[n]
        }


class Median(Collected[float]):
    """The median of the counted values as `key`; nothing if none was counted."""

    def __init__(self, key: str) -> None:
        super().__init__()
        self.key = key

    def update(self, counted: Tensor, values: Tensor) -> None:
        self.collected += values[counted].tolist()

    def compute(self) -> dict[str, Tensor]:
        values = self.of_all_ranks()
        return {self.key: torch.tensor(np.median(values))} if values else {}


class Share(_Sums):
    """The share of the counted entries that are hits; nothing if none was counted."""

    def __init__(self, key: str) -> None:
        super().__init__(2, 1)
        self.key = key

    def update(self, counted: Tensor, hits: Tensor) -> None:
        self.add(counted.reshape(-1, 1), hits.reshape(-1, 1))

    def compute(self) -> dict[str, Tensor]:
        count, hits = self.sums[:, 0]
        return {self.key: hits / count} if count else {}


class LengthErrors(_Sums):
    """Mean absolute error, bias (predicted minus true) and sample SD of named lengths in one unit."""

    def __init__(self, names: Sequence[str], unit: str) -> None:
        super().__init__(4, len(names))
        self.names = names
        self.unit = unit

    def update(self, measured: Tensor, errors: Tensor) -> None:
        self.add(measured, errors.abs(), errors, errors.double().square())

    def compute(self) -> dict[str, Tensor]:
        scores: dict[str, Tensor] = {}
        for name, sums in zip(self.names, self.sums.T, strict=True):
            scores |= _agreement(name, self.unit, *sums)
        return scores


def pairs_in(rows: Sequence[Row], measures: Iterable[tuple[str, str]]) -> Pairs:
    """Return 2 x n for each name and unit that some rows have, in an order that does not depend on theirs."""
    found = {}
    for name, unit in measures:
        pairs = (
            (row.get(f"{name}_{unit}", math.nan), row.get(f"{name}_bias_{unit}", math.nan)) for row in rows
        )
        if known := sorted(pair for pair in pairs if math.isfinite(sum(pair))):
            found[name, unit] = np.array(known).T
    return found


class Agreement(Collected[Row]):
    """The scores of `LengthErrors`, for measures that `compare` works out from several samples' rows."""

    def __init__(self, compare: Callable[[Sequence[Row]], Pairs]) -> None:
        super().__init__()
        self.compare = compare

    def update(self, rows: Sequence[Row]) -> None:
        self.collected += rows

    def compute(self) -> dict[str, Tensor]:
        scores: dict[str, Tensor] = {}
        for (name, unit), (_, differences) in self.compare(self.of_all_ranks()).items():
            errors = torch.from_numpy(differences)
            sums = (errors.new_tensor(len(errors)), errors.abs().sum(), errors.sum(), errors.square().sum())
            scores |= _agreement(name, unit, *sums)
        return scores


def _agreement(
    name: str, unit: str, count: Tensor, absolute: Tensor, signed: Tensor, squared: Tensor
) -> dict[str, Tensor]:
    """Return the scores of `count` differences, given their three sums."""
    scores = {
        f"{name}_error_{unit}": absolute / count,
        f"{name}_bias_{unit}": signed / count,
        f"{name}_{unit}_samples": count,
    }
    if count > 1:
        scores[f"{name}_sd_{unit}"] = ((squared - signed**2 / count).clamp(min=0) / (count - 1)).sqrt()
    return scores if count else {}


def measure(points: Tensor, ends: Tensor, spacing: Tensor) -> Tensor:
    """Return N x M lengths between the points that `ends` (M x 2) picks: mm, or px where spacing is NaN.

    `spacing` is N x 2, or N x M x 2 where each length has its own.
    """
    offsets = points[:, ends[:, 0]] - points[:, ends[:, 1]]
    spacing = spacing[:, None] if spacing.ndim == 2 else spacing
    return torch.hypot(*(offsets * spacing.nan_to_num(1.0)).unbind(2))


def curve_distance(predicted: Array, instances: Sequence[Array]) -> float:
    """The mean distance from each polyline to the other, averaged both ways; for the nearest instance."""
    if not np.isfinite(predicted).all():
        return float("nan")
    return min((_mean_distance(predicted, line) + _mean_distance(line, predicted)) / 2 for line in instances)


def _mean_distance(line: Array, other: Array, samples: int = 128) -> float:
    points = points_along(line, (np.arange(samples) + 0.5) / samples)
    steps = np.diff(other, axis=0, append=other[-1:])
    offsets = points[:, None] - other
    shares = ((offsets * steps).sum(2) / np.maximum((steps**2).sum(1), 1e-12)).clip(0, 1)
    return float(np.linalg.norm(offsets - shares[..., None] * steps, axis=2).min(1).mean())
