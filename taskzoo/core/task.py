"""The contract that every workload fills in."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, ClassVar, Generic

from torch import Tensor
from torchmetrics import Metric

from taskzoo.core.data import DataModule
from taskzoo.core.loading import BatchT
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.protocols import offers
from taskzoo.core.published import Imported, Publishable, Signature
from taskzoo.core.scoring import PredictionT, Scorer, Scores
from taskzoo.core.trainable import ModelT, Trainable
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import WeightsFile


class Task(Trainable[BatchT, ModelT], Generic[BatchT, PredictionT, ModelT]):
    """A workload: a built `model` plus plain values. Constructors read no files.

    Call the model as `self.network`, which is the EMA outside training. A task does not know its
    strategy, precision or logger. Pass unknown keyword arguments on to this base.
    """

    #: A NamedTuple that states shapes and ranges. The DataModule declares the same one.
    batch_type: ClassVar[type]
    #: The metric that picks `best.ckpt` and ranks sweeps.
    lead_metric: ClassVar[str] = "loss"
    #: Shell patterns of the metrics that should rise. All others should fall.
    higher_is_better: ClassVar[tuple[str, ...]] = ()
    #: Arguments that describe the weights rather than the recipe, so fine-tuning takes them from `weights=`.
    inherited: ClassVar[tuple[str, ...]] = ()
    #: Arguments that name the user's own material. Giving one makes `preset=auto` choose `full`.
    sources: ClassVar[tuple[str, ...]] = ("config_file",)
    #: What `baseline` is, in a word or two.
    baseline_name: ClassVar[str] = "baseline"
    #: How many training samples `fit_baseline` gets; 0 where there is nothing to fit.
    baseline_samples: ClassVar[int] = 0
    #: `preview` is called on the first validation batches until it has been offered this many samples.
    preview_samples: ClassVar[int] = 4
    #: The keys of `preview`, for a saved dashboard.
    preview_titles: ClassVar[tuple[str, ...]] = ()

    def __init__(self, model: ModelT, **shared: Any) -> None:
        super().__init__(model, **shared)
        self.baseline_state: dict[str, Tensor] = {}
        self.scores: Scores | None = None  # of the last validation
        self.data_for_inputs: DataModule[Any, Any] | None = None  # set by `taskzoo.load_task`
        self._scorer: Scorer | None = None

    # Scoring. `loss` and `load_frozen` are declared in Trainable.

    def predict(self, batch: BatchT) -> PredictionT:
        """The full answer for a labelled batch, in user units: tiling, padding, decoding."""
        raise NotImplementedError

    def validation_loss(self, batch: BatchT, prediction: PredictionT) -> dict[str, Tensor]:
        """The terms of `loss`, as means of per-sample values. Override it to reuse `prediction`."""
        return self.loss(batch)

    def build_metrics(self) -> dict[str, Metric]:
        """Fresh metrics. One whose `compute` gives a dict contributes that dict's keys, not its own.

        With none, the metrics are the means of `sample_scores`.
        """
        return {}

    def update_metrics(
        self, metrics: Mapping[str, Metric], batch: BatchT, prediction: PredictionT
    ) -> dict[str, Tensor] | None:
        """Feed one batch to the metrics. One that is never fed is left out of the scores.

        By default each gets the `sample_scores` of its name. Those are returned, to be computed only once.
        """
        scores = self.sample_scores(batch, prediction)
        for name in scores.keys() & metrics.keys():
            metrics[name].update(scores[name])
        return scores

    def sample_scores(self, batch: BatchT, prediction: PredictionT) -> dict[str, Tensor]:
        """Each sample's scores, the lead metric among them; NaN where one does not apply."""
        return {}

    def fit_baseline(self, batches: Iterable[BatchT]) -> dict[str, Tensor]:
        """Fit the baseline on plain training batches. The result is saved, as `baseline_state`."""
        return {}

    def baseline(self, batch: BatchT) -> PredictionT | None:
        """The answer without a network, or None if there is none (imported weights have no fitted one)."""
        return None

    def preview(self, batch: BatchT, prediction: PredictionT) -> dict[str, Tensor]:
        """Named pictures, 3 x H x W in 0..1, of at most `preview_samples` of the batch."""
        return {}

    @classmethod
    def maximises(cls, metric: str) -> bool:
        return any(fnmatchcase(metric, pattern) for pattern in cls.higher_is_better)

    # Predicting and exporting.

    def infer(self, batch: Any) -> Any:
        """The answer for a batch of `DataModule.load_input`. It may turn gradients on for itself."""
        return self.predict(batch)

    def writer(self, folder: OutputFolder) -> Writer:
        """The object that saves what `infer` returns."""
        raise UserError(f"{type(self).__name__} defines no writer, so it cannot predict to files.")

    def forward(self, *tensors: Tensor) -> Any:
        """The exportable graph."""
        return self.network(*tensors)

    def example_inputs(self, count: int) -> tuple[Tensor, ...]:
        """Random inputs for `forward`, as a batch of `count`."""
        raise UserError(f"{type(self).__name__} defines no example_inputs, so it has no ONNX export.")

    def signature(self) -> Signature:
        """Names and ranges of what `forward` takes and gives."""
        return Signature({"input": "as example_inputs gives it"}, {"output": "as forward gives it"})

    def published_layout(self) -> dict[str, Any]:
        """The network's weights as its authors save them, for tools that read their files."""
        if not offers(self.network, Publishable):
            raise UserError(
                f"{type(self.network).__name__} has no method published_layout(), so it cannot be written in "
                "its authors' layout. Use .safetensors or .onnx."
            )
        return self.network.published_layout()

    def embeddable(self) -> dict[str, dict[str, Tensor]]:
        """Frozen weights that an export may carry, by the name of the argument that holds their path.

        They are stored as `<argument>.<key>`, and on loading that argument points at the export itself.
        """
        return {}

    # Building. These run before the constructor; `args` are the task's arguments so far.

    @classmethod
    def recognise(cls, file: WeightsFile, args: Mapping[str, Any]) -> Imported | None:
        """Translate a published layout, or return None. `args` holds only what the user typed."""
        return None

    @classmethod
    def settings(cls, args: Mapping[str, Any]) -> dict[str, Any]:
        """Config values by dotted key that a file named in `args` asks for. The command line beats them."""
        return {}

    @classmethod
    def prepare(cls, args: Mapping[str, Any], data: DataModule[Any, Any], run_dir: Path) -> dict[str, Any]:
        """Before a new run: make or inspect files, and return values to be used like `describe`'s.

        Only rank zero calls it.
        """
        return {}

    @classmethod
    def stand_ins(cls, args: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        """For `benchmark` without data: values like `describe`'s that give the recipe its usual size."""
        return {}

    def adapt_weights(self, state: dict[str, Tensor], args: Mapping[str, Any]) -> dict[str, Tensor]:
        """Before fine-tuning from a task built with `args`: drop tensors that fit but mean something else."""
        return state

    # Lightning's steps. Loaders give lists of batches here, as sizes may differ and padding is dropped.

    def setup(self, stage: str) -> None:
        super().setup(stage)
        data = getattr(self._trainer, "datamodule", None)
        if stage == "fit" and self.baseline_samples and not self.baseline_state and data is not None:
            self.baseline_state = self.fit_baseline(data.plain_training_batches(self.baseline_samples))

    def on_validation_epoch_start(self) -> None:
        self.begin_inference()
        # Within one fit the baseline's scores cannot change.
        known = self.scores.baseline if self.scores and self.trainer.state.fn == "fit" else None
        self._scorer = Scorer(self, known_baseline=known)

    def validation_step(self, batches: list[BatchT], _index: int) -> None:
        assert self._scorer is not None
        for batch in batches:
            self._scorer.add(batch)

    def on_validation_epoch_end(self) -> None:
        assert self._scorer is not None
        self.scores, self._scorer = self._scorer.compute(), None
        self.end_inference()
        prefix = "test" if self.trainer.testing else "val"
        values = {f"{prefix}/{name}": value for name, value in self.scores.metrics.items()}
        self.log_dict(values, logger=bool(self.loggers))

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batches: list[Any], _index: int) -> list[Any]:
        return [self.run_inference(self.infer, batch) for batch in batches]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["baseline"] = {name: value.cpu() for name, value in self.baseline_state.items()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.baseline_state = checkpoint.get("baseline", {})
