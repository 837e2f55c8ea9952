"""Validates a task and its baselines."""

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils._pytree import tree_leaves
from torchmetrics import Metric

from taskzoo.core.arguments import part_of
from taskzoo.core.kernels import plain_float32
from taskzoo.core.scoring import SampleMean, ScoreAccumulator, Scores, strongest_first
from taskzoo.core.step.loop import datamodule_of, policy_of
from taskzoo.core.task.mistakes import check_scores
from taskzoo.core.task.optional import DefinesMetrics, NamesScoredInputs, lead_metric_of

if TYPE_CHECKING:
    from taskzoo.core.task import AnyTask


class Validator:
    """`begin`, `step` for each list of batches, and `end`, which leaves the result in the task's `scores`."""

    def __init__(self, task: "AnyTask") -> None:
        self.task = task
        self._scored_inputs = task.scored_inputs if isinstance(task, NamesScoredInputs) else _sample_tensors
        self._so_far = ScoreAccumulator()
        self._averages_scores = True
        self._scores_baselines = True

    @property
    def needs_baseline_fit(self) -> bool:
        return self.task.baseline_samples > 0 and not self.task.has_fitted_baseline()

    def fit_missing_baseline(self) -> None:
        task = self.task
        if self.needs_baseline_fit and (data := datamodule_of(task)):
            task.baseline_state = task.fit_baseline(data.plain_training_batches(task.baseline_samples))

    def begin(self) -> None:
        task = self.task
        if task.stepper.recorder is not None:
            task.stepper.recorder.release()  # scoring could not use that memory
        task.network_set.begin_inference()
        # Within one fit neither the inputs nor the baselines' scores can change.
        self._scores_baselines = task.scores is None or task.trainer.state.fn != "fit"
        if self._scores_baselines:
            with plain_float32(task.device):
                self.fit_missing_baseline()  # imported weights come without one
        self._so_far = ScoreAccumulator(self._fresh_metrics)
        self._averages_scores = not self._so_far.metrics

    def _fresh_metrics(self) -> dict[str, Metric]:
        return {name: metric.to(self.task.device) for name, metric in self.task.build_metrics().items()}

    def step(self, batches: list[Any]) -> None:
        """Loaders give lists of batches, as sizes may differ and padding is dropped."""
        task = self.task
        for batch in batches:
            if self._scores_baselines:
                self._so_far.add_inputs(self._scored_inputs(batch))
            prediction = task.run_inference(task.predict, batch)
            with plain_float32(task.device):
                self._score(batch, prediction)

    def _score(self, batch: Any, prediction: Any) -> None:
        task = self.task
        so_far = self._so_far
        terms = task.validation_loss(batch, prediction)
        scores = self._feed(so_far.metrics, batch, prediction)
        for name, answer in task.baselines(batch).items() if self._scores_baselines else ():
            self._feed(so_far.baseline_metrics[name], batch, answer)
            so_far.answered[name] += len(batch.name)
        if task.global_rank == 0 and len(so_far.rows) < task.preview_samples:
            for title, picture in task.preview(batch, prediction).items():
                so_far.previews[title].append(picture)
        so_far.add(batch.name, terms, scores or task.sample_scores(batch, prediction))

    def _feed(self, metrics: dict[str, Metric], batch: Any, answer: Any) -> dict[str, Tensor] | None:
        if not self._averages_scores:
            return self.task.update_metrics(metrics, batch, answer)
        scores = self.task.sample_scores(batch, answer)
        for name, values in scores.items():
            if name not in metrics:
                metrics[name] = SampleMean().to(self.task.device)
            metrics[name].update(values)
        return scores

    def end(self) -> None:
        task = self.task
        with plain_float32(task.device):
            scores = self._so_far.finish(task.device)
        self._so_far = ScoreAccumulator()
        task.network_set.end_inference()
        if task.scores is None:
            check_scores(type(task), scores)
        elif not self._scores_baselines:
            scores = replace(scores, baselines=task.scores.baselines, inputs=task.scores.inputs)
        lead = lead_metric_of(task, part.args if (part := part_of(task)) else {})
        baselines = strongest_first(scores.baselines, lead, task.maximises)
        task.scores = replace(scores, baselines=baselines, definitions=self._definitions(scores))
        policy_of(task.trainer).log_validation(task, scores.metrics)

    def _definitions(self, scores: Scores) -> dict[str, str]:
        by_pattern = self.task.metric_definitions() if isinstance(self.task, DefinesMetrics) else {}
        return {
            name: text
            for pattern, text in by_pattern.items()
            for name in scores.metrics
            if fnmatchcase(name, pattern)
        }


def _sample_tensors(batch: Any) -> list[Tensor]:
    count = len(batch.name)
    return [each for each in tree_leaves(batch) if isinstance(each, Tensor) and each.shape[:1] == (count,)]
