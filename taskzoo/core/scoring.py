"""The scores of one validation pass, and how they are gathered from all ranks."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from taskzoo.core.distributed import gather_objects
from taskzoo.core.pictures import stacked
from taskzoo.errors import UserError


@dataclass(frozen=True)
class Scores:
    """Equal on all ranks, but for `previews`, which only rank zero makes."""

    metrics: dict[str, float]
    baselines: dict[str, dict[str, float]]  # by name, the strongest first
    rows: list[dict[str, Any]]  # one per sample: its name and scores
    previews: dict[str, Tensor]
    unfed: tuple[str, ...] = ()  # metrics that were built, but got no value
    inputs: str = ""  # a checksum of the samples as the model got them, with their labels
    definitions: dict[str, str] = field(default_factory=dict)  # by metric, where the task states one

    @property
    def baseline(self) -> dict[str, float]:
        """The scores of the strongest baseline."""
        return next(iter(self.baselines.values()), {})


def strongest_first(
    baselines: Mapping[str, dict[str, float]], lead: str, maximises: Callable[[str], bool]
) -> dict[str, dict[str, float]]:
    """Sort by the lead metric, or where no baseline has that, as with the loss, by their first one."""
    names = [name for scores in baselines.values() for name in scores]
    metric = lead if lead in names or not names else names[0]

    def weakness(name: str) -> float:
        value = baselines[name].get(metric, math.nan)
        return math.inf if math.isnan(value) else -value if maximises(metric) else value

    return {name: baselines[name] for name in sorted(baselines, key=weakness)}


class SampleMean(Metric):
    """The mean of per-sample values. NaN stays NaN, so that a broken network shows."""

    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, values: Tensor) -> None:
        self.total += values.double().sum()
        self.count += values.numel()

    def compute(self) -> Tensor:
        return self.total / self.count


class ScoreAccumulator:
    """What one rank has scored so far. `finish` is the only collective."""

    def __init__(self, fresh_metrics: Callable[[], dict[str, Metric]] = dict) -> None:
        self.metrics = fresh_metrics()
        self.baseline_metrics: dict[str, dict[str, Metric]] = defaultdict(fresh_metrics)
        self.answered: Counter[str] = Counter()  # samples, by baseline
        self.rows: list[dict[str, Any]] = []
        self.previews: dict[str, list[Tensor]] = defaultdict(list)
        self._loss_sums: dict[str, float] = defaultdict(float)
        self._checksum = 0

    def add_inputs(self, tensors: Sequence[Tensor]) -> None:
        """Sum the samples' checksums, so that neither the batches nor the ranks change the total."""
        for sample in zip(*(each.detach().float().cpu().numpy() for each in tensors), strict=True):
            checksum = 0
            for values in sample:
                checksum = zlib.crc32(np.ascontiguousarray(values).tobytes(), checksum)
            self._checksum += checksum

    def add(self, names: Sequence[str], terms: Mapping[str, Tensor], scores: Mapping[str, Tensor]) -> None:
        for term, value in terms.items():
            self._loss_sums[term] += float(value.mean()) * len(names)
        columns = {key: values.tolist() for key, values in scores.items()}
        for index, name in enumerate(names):
            self.rows.append({"name": name} | {key: values[index] for key, values in columns.items()})

    def finish(self, device: torch.device) -> Scores:
        ranks = gather_objects((self.rows, dict(self._loss_sums)))
        rows = sorted((row for rank_rows, _ in ranks for row in rank_rows), key=lambda row: row["name"])
        if not rows:
            raise UserError("No validation sample could be read. Run the check command to see why.")
        terms: dict[str, float] = defaultdict(float)
        for _, sums in ranks:
            for term, total in sums.items():
                terms[f"loss_{term}"] += total / len(rows)
        metrics, unfed = _compute(self.metrics, device)
        answered = sum(gather_objects(self.answered), Counter[str]())
        # A baseline that leaves samples out does not compare with the model.
        whole = [name for name, count in answered.items() if count == len(rows)]
        baselines = {name: _compute(self.baseline_metrics[name], device)[0] for name in whole}
        metrics.setdefault("loss", sum(terms.values()))
        previews = {title: stacked(pictures) for title, pictures in self.previews.items()}
        inputs = f"{sum(gather_objects(self._checksum)):x}"
        return Scores({**metrics, **terms}, baselines, rows, previews, unfed, inputs)


def _compute(metrics: Mapping[str, Metric], device: torch.device) -> tuple[dict[str, float], tuple[str, ...]]:
    """Return the values of the metrics that some rank has fed, and the names of the others."""
    ranks = gather_objects({name: metric.update_called for name, metric in metrics.items()})
    values: dict[str, float] = {}
    unfed = []
    for name in dict.fromkeys(name for fed in ranks for name in fed):
        if not any(fed.get(name) for fed in ranks):
            unfed.append(name)
            continue
        # A rank without samples has not met the scores' names, but must take part in their sums.
        result = (metrics[name] if name in metrics else SampleMean().to(device)).compute()
        entries = {name: result} if isinstance(result, Tensor) else result
        values |= {key: float(value) for key, value in entries.items()}
    return values, tuple(unfed)
