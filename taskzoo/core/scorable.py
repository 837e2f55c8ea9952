"""How a task is validated and run on new inputs, and what it may change about that."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_leaves
from torchmetrics import Metric

from taskzoo.core.arguments import part_of
from taskzoo.core.checkpoint import Checkpoint
from taskzoo.core.loading import BatchT
from taskzoo.core.networks import ModelT
from taskzoo.core.scoring import SampleMean, Scores, Tally, strongest_first
from taskzoo.core.trainable import Trainable
from taskzoo.errors import UserError, suggestion

PredictionT = TypeVar("PredictionT")


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


class Scorable(Trainable[BatchT, ModelT], Generic[BatchT, PredictionT, ModelT]):
    """Owns Lightning's validation and prediction hooks. `Task` documents the first three methods."""

    #: The metric that picks `best.ckpt` and ranks sweeps.
    lead_metric: ClassVar[str] = "loss"
    #: Shell patterns of the metrics that should rise. All others should fall.
    higher_is_better: ClassVar[tuple[str, ...]] = ()
    #: Shell patterns of the metrics that some data leaves without a value.
    optional_metrics: ClassVar[tuple[str, ...]] = ()
    #: What `baseline` is, in a word or two.
    baseline_name: ClassVar[str] = "baseline"
    #: How many training samples `fit_baseline` gets; 0 where there is nothing to fit.
    baseline_samples: ClassVar[int] = 0
    #: `preview` is called on the first validation batches until it has been offered this many samples.
    preview_samples: ClassVar[int] = 4
    #: Whether `preview` pictures the batch that it is given, so that `compare` can draw the worst samples.
    previews_show_samples: ClassVar[bool] = True
    #: The keys of `preview`, for a saved W&B workspace.
    preview_titles: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name in ("higher_is_better", "optional_metrics"):
            if isinstance(patterns := vars(cls).get(name), str):
                raise UserError(
                    f"{cls.__name__}.{name} is text, so each of its letters would count as a metric. "
                    f'Add the comma that makes it a tuple: ("{patterns}",).'
                )
            near = difflib.get_close_matches(name, vars(cls), n=1, cutoff=0.9)
            if near and near != [name] and isinstance(vars(cls)[near[0]], str | tuple | list):
                raise UserError(f"{cls.__name__}.{near[0]} has no effect. Did you mean {name}?")

    def __init__(self, model: ModelT, **shared: Any) -> None:
        super().__init__(model, **shared)
        self.baseline_state: dict[str, Tensor] = {}
        self.scores: Scores | None = None  # of the last validation
        self._tally = Tally()
        self._averages_scores = True
        self._scores_baseline = True

    def predict(self, batch: BatchT) -> PredictionT:
        raise NotImplementedError

    def sample_scores(self, batch: BatchT, prediction: PredictionT) -> dict[str, Tensor]:
        raise NotImplementedError

    def baseline(self, batch: BatchT) -> PredictionT | None:
        raise NotImplementedError

    def baselines(self, batch: BatchT) -> dict[str, PredictionT]:
        """Every cheap answer, by name. All are scored, and the strongest by the lead metric is the baseline."""
        answer = self.baseline(batch)
        return {} if answer is None else {self.baseline_name: answer}

    def validation_loss(self, batch: BatchT, prediction: PredictionT) -> dict[str, Tensor]:
        """The terms of `loss`, as means of per-sample values. Override it to reuse `prediction`."""
        return self.loss(batch)

    def build_metrics(self) -> dict[str, Metric]:
        """Fresh metrics, where the means of `sample_scores` are not enough.

        One whose `compute` gives a dict contributes that dict's keys, not its own.
        """
        return {}

    def update_metrics(
        self, metrics: Mapping[str, Metric], batch: BatchT, prediction: PredictionT
    ) -> dict[str, Tensor] | None:
        """Feed one batch to the metrics of `build_metrics`.

        By default each gets the `sample_scores` of its name. Those are returned, to be computed only once.
        """
        scores = self.sample_scores(batch, prediction)
        for name in scores.keys() & metrics.keys():
            metrics[name].update(scores[name])
        return scores

    def scored_inputs(self, batch: BatchT) -> list[Tensor]:
        """The tensors, with a row per sample, that two models must have been given for their scores to compare."""
        count = len(batch.name)  # type: ignore[attr-defined]
        return [
            each for each in tree_leaves(batch) if isinstance(each, Tensor) and each.shape[:1] == (count,)
        ]

    def metric_definitions(self) -> dict[str, str]:
        """For shell patterns of metrics, a text that changes with their meaning. Only equal ones compare."""
        return {}

    def fit_baseline(self, batches: Iterable[BatchT]) -> dict[str, Tensor]:
        """Fit the baseline on plain training batches. The result is saved, as `baseline_state`."""
        return {}

    def has_fitted_baseline(self) -> bool:
        """Whether `baseline_state` holds all that the baselines need. If not, `fit_baseline` replaces it."""
        return bool(self.baseline_state)

    @property
    def needs_baseline_fit(self) -> bool:
        return self.baseline_samples > 0 and not self.has_fitted_baseline()

    def preview(self, batch: BatchT, prediction: PredictionT) -> dict[str, Tensor]:
        """Named pictures, 3 x H x W in 0..1, of at most `preview_samples` of the batch."""
        return {}

    def infer(self, batch: Any) -> Any:
        """The answer for a batch of `DataModule.load_input`. It may turn gradients on for itself."""
        return self.predict(batch)

    @classmethod
    def lead_metric_for(cls, args: Mapping[str, Any]) -> str:
        """The lead metric of a task with these arguments. Override it where some leave `lead_metric` no value."""
        return cls.lead_metric

    @classmethod
    def maximises(cls, metric: str) -> bool:
        return _matches(metric, cls.higher_is_better)

    @classmethod
    def _library_base(cls) -> "type[Scorable[Any, Any, Any]]":
        """The nearest class that is taskzoo's own, and so is known to have no slips."""
        ours = (each for each in cls.__mro__ if each.__module__.startswith("taskzoo."))
        return next(each for each in ours if issubclass(each, Scorable))

    @classmethod
    def _users_patterns(cls) -> list[str]:
        """The patterns of `higher_is_better` that a user wrote, and that must match a metric."""
        ours = cls._library_base().higher_is_better
        return [
            each
            for each in cls.higher_is_better
            if each not in ours and not _matches(each, cls.optional_metrics)
        ]

    @classmethod
    def has_unchecked_metrics(cls) -> bool:
        """Whether a user's class names metrics that only a validation can show to be there."""
        builds_own = cls.build_metrics is not cls._library_base().build_metrics
        return builds_own or any(pattern != cls.lead_metric for pattern in cls._users_patterns())

    # Lightning's hooks. Loaders give lists of batches here, as sizes may differ and padding is dropped.

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            self._fit_missing_baseline()

    def _fit_missing_baseline(self) -> None:
        if self.needs_baseline_fit and self.data_module:
            batches = self.data_module.plain_training_batches(self.baseline_samples)
            self.baseline_state = self.fit_baseline(batches)

    def on_validation_epoch_start(self) -> None:
        self.begin_inference()
        # Within one fit neither the inputs nor the baseline's scores can change.
        self._scores_baseline = self.scores is None or self.trainer.state.fn != "fit"
        if self._scores_baseline:
            with self.plain_float32():
                self._fit_missing_baseline()  # imported weights come without one
        self._tally = Tally(self._fresh_metrics)
        self._averages_scores = not self._tally.metrics

    def _fresh_metrics(self) -> dict[str, Metric]:
        return {name: metric.to(self.device) for name, metric in self.build_metrics().items()}

    def validation_step(self, batches: list[BatchT], _index: int) -> None:
        for batch in batches:
            if self._scores_baseline:
                self._tally.add_inputs(self.scored_inputs(batch))
            prediction = self.run_inference(self.predict, batch)
            with self.plain_float32():
                self._score(batch, prediction)

    def _score(self, batch: Any, prediction: PredictionT) -> None:
        tally = self._tally
        terms = self.validation_loss(batch, prediction)
        scores = self._feed(tally.metrics, batch, prediction)
        for name, answer in self.baselines(batch).items() if self._scores_baseline else ():
            self._feed(tally.baseline_metrics[name], batch, answer)
            tally.answered[name] += len(batch.name)
        if self.global_rank == 0 and len(tally.rows) < self.preview_samples:
            for title, picture in self.preview(batch, prediction).items():
                tally.previews[title].append(picture)
        tally.add(batch.name, terms, scores or self.sample_scores(batch, prediction))

    def _feed(
        self, metrics: dict[str, Metric], batch: BatchT, answer: PredictionT
    ) -> dict[str, Tensor] | None:
        if not self._averages_scores:
            return self.update_metrics(metrics, batch, answer)
        scores = self.sample_scores(batch, answer)
        for name, values in scores.items():
            if name not in metrics:
                metrics[name] = SampleMean().to(self.device)
            metrics[name].update(values)
        return scores

    def on_validation_epoch_end(self) -> None:
        with self.plain_float32():
            scores = self._tally.finish(self.device)
        self._tally = Tally()
        self.end_inference()
        if self.scores is None:
            self._refuse_slips(scores)
        elif not self._scores_baseline:
            scores = replace(scores, baselines=self.scores.baselines, inputs=self.scores.inputs)
        lead = self.lead_metric_for(part.args if (part := part_of(self)) else {})
        definitions = {
            name: text
            for pattern, text in self.metric_definitions().items()
            for name in scores.metrics
            if fnmatchcase(name, pattern)
        }
        baselines = strongest_first(scores.baselines, lead, self.maximises)
        self.scores = replace(scores, baselines=baselines, definitions=definitions)
        if self.trainer.state.fn == "fit" and not (self.under_engine or self.trainer.sanity_checking):
            self.observe_validation(scores.metrics)
        prefix = "test" if self.trainer.testing else "val"
        values = {f"{prefix}/{name}": value for name, value in scores.metrics.items()}
        self.log_dict(values, logger=bool(self.loggers) and not self.under_engine)

    def _refuse_slips(self, scores: Scores) -> None:
        task = type(self).__name__
        for name in scores.unfed:
            if not _matches(name, self.optional_metrics):
                raise UserError(
                    f"{task} builds the metric {name} but never feeds it, so it has no score. Give that name in "
                    "sample_scores, feed it in update_metrics, or list it in optional_metrics."
                )
        known = (*scores.metrics, *scores.unfed, *scores.rows[0])
        falling = [name for name in scores.metrics if not (self.maximises(name) or name.startswith("loss"))]
        for pattern in self._users_patterns():
            if falling and not any(fnmatchcase(name, pattern) for name in known):
                raise UserError(
                    f"{task}.higher_is_better names {pattern}, which is no metric. {suggestion(pattern, falling)} "
                    "If only some data has it, list it in optional_metrics."
                )

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batches: list[Any], _index: int) -> list[Any]:
        return [self.run_inference(self.infer, batch) for batch in batches]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        Checkpoint(checkpoint).store_baseline(self.baseline_state)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.baseline_state = Checkpoint(checkpoint).baseline
