"""The contract that every workload fills in."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Self

from torch import Tensor

from taskzoo.core.arguments import RemembersArguments, part_of, saved_arguments
from taskzoo.core.checkpoint import Checkpoint, Description
from taskzoo.core.data import DataModule
from taskzoo.core.exportable import Exportable
from taskzoo.core.loading import BatchT
from taskzoo.core.networks import ModelT
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.preparable import Preparable
from taskzoo.core.scorable import PredictionT, Scorable
from taskzoo.errors import UserError


class Task(
    Scorable[BatchT, PredictionT, ModelT],
    Exportable[ModelT],
    Preparable,
    RemembersArguments,
    Generic[BatchT, PredictionT, ModelT],
):
    """A workload. To write one, set `batch_type` and `lead_metric`, and fill in the five methods below.

    Call the model as `self.network`, which is the EMA outside training. A constructor takes plain values, reads
    no files, and passes `**shared` on to this base. Everything else is optional, and has a module of its own:

    - `networks`: the model's Protocol, frozen networks and starting values.
    - `scorable`: which scores should rise, other metrics than means, a fitted baseline and pictures.
    - `exportable`: ONNX and the authors' layout.
    - `preparable`: published weights, fine-tuning, and files to make before a run.

    Args:
        model: the network to train.
        ema_decay: keeps a moving average of the weights, which is what gets scored and used. None for none.
        ema_warmup: caps that decay at (1 + step) / (10 + step).
        extra_losses: the user's own losses by name, as `ExtraLoss`. See `extra_terms`.
    """

    #: A NamedTuple that states shapes and ranges. The DataModule declares the same one.
    batch_type: ClassVar[type]

    def __init__(self, model: ModelT, **shared: Any) -> None:
        super().__init__(model, **shared)
        #: Set by `taskzoo.load_task`, for `taskzoo.predict`.
        self.data_for_inputs: DataModule[Any, Any] | None = None
        #: Set by the engine, which knows the config that the task came from.
        self.description = Description()

    def loss(self, batch: BatchT) -> dict[str, Tensor]:
        """Named scalar terms, already weighted, each a mean over samples. The base sums and logs them."""
        raise NotImplementedError

    def predict(self, batch: BatchT) -> PredictionT:
        """The full answer for a labelled batch, in user units: tiling, padding, decoding."""
        raise NotImplementedError

    def sample_scores(self, batch: BatchT, prediction: PredictionT) -> dict[str, Tensor]:
        """Each sample's scores, the lead metric among them. Their means are the metrics."""
        return {}

    def baseline(self, batch: BatchT) -> PredictionT | None:
        """The answer without a network, or None if there is none. For several, override `baselines`."""
        return None

    def summary_pictures(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        """Named plots of all samples' `sample_scores`, 3 x H x W in 0..1, which `eval` saves with its previews."""
        return {}

    def writer(self, folder: OutputFolder) -> Writer:
        """The object that saves what `infer` returns, which by default is what `predict` does."""
        raise UserError(f"{type(self).__name__} defines no writer, so it cannot predict to files.")

    def as_in_a_run(self, batch: BatchT) -> BatchT:
        """For `benchmark`, which counts a step's work before the run has cached anything: add what it will cache."""
        return batch

    # Lightning's ways of saving and loading.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        known = self.description
        data = self.data_module
        description = replace(
            known,
            task=known.task or part_of(self),
            model=known.model or part_of(self.model),
            data=known.data if self.under_engine else part_of(data) or known.data,
            split=data.split_record() if data else {"seen": known.split.get("seen", {})},
            step=self.global_step,
        )
        Checkpoint(checkpoint).describe(description)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.description = replace(self.description, split=Checkpoint(checkpoint).description.split)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **keywords: Any) -> Self:
        """As in Lightning, for checkpoints of the engine and of your own Trainer. Keywords replace saved arguments.

        Give a model of your own as `model=`, since no file names code to run.
        """
        if isinstance(checkpoint_path, str | Path):
            needs_model = "model" in inspect.signature(cls).parameters and "model" not in keywords
            keywords = saved_arguments(Path(checkpoint_path), with_model=needs_model) | keywords
        return super().load_from_checkpoint(checkpoint_path, *args, **keywords)


AnyTask = Task[Any, Any, Any]
