"""One validation pass: metrics, loss terms, the baseline, per-sample rows and previews."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torchmetrics import Metric

from taskzoo.core.distributed import gather_objects
from taskzoo.core.pictures import stacked
from taskzoo.errors import UserError

PredictionT = TypeVar("PredictionT")


@dataclass(frozen=True)
class Scores:
    """Equal on all ranks, but for `previews`, which only rank zero makes."""

    metrics: dict[str, float]
    baseline: dict[str, float]
    rows: list[dict[str, Any]]  # one per sample: its name and scores
    previews: dict[str, Tensor]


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


class Scorer:
    """Accumulates on each rank alone; `compute` is the only collective."""

    def __init__(self, task: Any, known_baseline: dict[str, float] | None = None) -> None:
        self.task, self.known_baseline = task, known_baseline
        self.metrics = self._fresh_metrics()
        self.averages_scores = not self.metrics
        self.baseline_metrics = self._fresh_metrics() if known_baseline is None else {}
        self.loss_sums: dict[str, float] = defaultdict(float)
        self.rows: list[dict[str, Any]] = []
        self.previews: dict[str, list[Tensor]] = defaultdict(list)

    def _fresh_metrics(self) -> dict[str, Metric]:
        return {name: metric.to(self.task.device) for name, metric in self.task.build_metrics().items()}

    def add(self, batch: Any) -> None:
        task, names = self.task, batch.name
        prediction = task.run_inference(task.predict, batch)
        with task.plain_float32():
            for term, value in task.validation_loss(batch, prediction).items():
                self.loss_sums[term] += float(value.mean()) * len(names)
            scores = self._feed(self.metrics, batch, prediction)
            if self.known_baseline is None and (baseline := task.baseline(batch)) is not None:
                self._feed(self.baseline_metrics, batch, baseline)
            if task.global_rank == 0 and len(self.rows) < task.preview_samples:
                for title, picture in task.preview(batch, prediction).items():
                    self.previews[title].append(picture)
            scores = scores or task.sample_scores(batch, prediction)
        columns = {key: values.tolist() for key, values in scores.items()}
        for index, name in enumerate(names):
            self.rows.append({"name": name} | {key: values[index] for key, values in columns.items()})

    def _feed(self, metrics: dict[str, Metric], batch: Any, prediction: Any) -> Any:
        if not self.averages_scores:
            return self.task.update_metrics(metrics, batch, prediction)
        scores = self.task.sample_scores(batch, prediction)
        for name, values in scores.items():
            metrics.setdefault(name, SampleMean().to(values.device)).update(values)
        return scores

    def compute(self) -> Scores:
        ranks = gather_objects((self.rows, dict(self.loss_sums)))
        rows = sorted((row for rank_rows, _ in ranks for row in rank_rows), key=lambda row: row["name"])
        if not rows:
            raise UserError("No validation sample could be read. Run the check command to see why.")
        terms: dict[str, float] = defaultdict(float)
        for _, sums in ranks:
            for term, total in sums.items():
                terms[f"loss_{term}"] += total / len(rows)
        with self.task.plain_float32():
            metrics = _compute(self.metrics)
            baseline = _compute(self.baseline_metrics) if self.known_baseline is None else self.known_baseline
        metrics.setdefault("loss", sum(terms.values()))
        previews = {title: stacked(pictures) for title, pictures in self.previews.items()}
        return Scores({**metrics, **terms}, baseline, rows, previews)


def _compute(metrics: Mapping[str, Metric]) -> dict[str, float]:
    fed_here = [name for name, metric in metrics.items() if metric.update_called]
    fed = dict.fromkeys(name for names in gather_objects(fed_here) for name in names)
    values: dict[str, float] = {}
    for name, metric in ({name: SampleMean() for name in fed if name not in metrics} | dict(metrics)).items():
        if name in fed:
            result = metric.compute()
            entries = {name: result} if isinstance(result, torch.Tensor) else result
            values |= {key: float(value) for key, value in entries.items()}
    return values
