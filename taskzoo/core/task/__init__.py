"""The contract that every workload fills in. The other files here are the helpers that a task holds."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, cast

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torchmetrics import Metric
from typing_extensions import TypeVar

from taskzoo.core.adversarial import Adversary, Augment, unchanged
from taskzoo.core.arguments import RemembersArguments, saved_arguments
from taskzoo.core.checkpoint import Checkpoint, Description
from taskzoo.core.data import AnyData
from taskzoo.core.data.packed import moved
from taskzoo.core.data.samples import BatchT
from taskzoo.core.kernels import run_in_dtype
from taskzoo.core.optim.optimization import Optimization
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.parameters import OptimizerFactory, ParameterRules
from taskzoo.core.protocols import require
from taskzoo.core.published import Imported, Reader, Signature
from taskzoo.core.rates import TorchScheduler
from taskzoo.core.schedules import Schedule
from taskzoo.core.scoring import Scores
from taskzoo.core.step.stepper import Stepper
from taskzoo.core.task import mistakes, saving
from taskzoo.core.task.networks import NetworkSet
from taskzoo.core.task.validation import Validator
from taskzoo.core.trainable import ExtraLoss
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import WeightsFile

PredictionT = TypeVar("PredictionT")
ModelT = TypeVar("ModelT", bound=nn.Module, default=nn.Module)
FrozenT = TypeVar("FrozenT", bound=nn.Module)
ResultT = TypeVar("ResultT")


class Task(LightningModule, RemembersArguments, Generic[BatchT, PredictionT, ModelT]):
    """A workload. To write one, set `batch_type` and `lead_metric`, and fill in the first five methods.

    Call the model as `self.network`, which is the EMA outside training. A constructor takes plain values, reads
    no files, and passes `**shared` on to this base. Everything else is optional, and `optional.py` lists a few
    more members that a task may define.

    Args:
        model: the network to train.
        ema_decay: keep an exponential moving average (EMA) of the weights, with this decay. It is then what gets
            scored, exported and used to predict.
        ema_warmup: cap that decay at (1 + step) / (10 + step), so that the average follows a young model.
        extra_losses: your own losses by name. In a config, they are entries of `task.losses` with a `_target_`.
    """

    #: A NamedTuple that states shapes and ranges. The DataModule declares the same one.
    batch_type: ClassVar[type]
    #: The Protocol that every model of this task must meet. It is checked when the task is built.
    model_protocol: ClassVar[Any] = None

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

    #: The published layouts that `weights=` takes, in the order in which they are tried.
    weight_readers: ClassVar[tuple[Reader, ...]] = ()
    #: Arguments that describe the weights rather than the recipe, so fine-tuning takes them from `weights=`.
    inherited: ClassVar[tuple[str, ...]] = ()
    #: Arguments that fine-tuning takes from `weights=` too, unless the experiment or the user sets them.
    carried: ClassVar[tuple[str, ...]] = ()
    #: Further arguments that say what the weights mean. A resumed run cannot change these, nor `inherited`.
    fixed_on_resume: ClassVar[tuple[str, ...]] = ()
    #: Arguments that `eval` and `predict` do not read.
    training_only: ClassVar[tuple[str, ...]] = ()
    #: Arguments that name the user's own material. Giving one makes `preset=auto` choose `full`.
    sources: ClassVar[tuple[str, ...]] = ()
    #: The argument, if any, that names a file for `ReadsSettings.settings`. It counts as a source.
    settings_argument: ClassVar[str] = ""
    #: The values of `export format=` for which `ExportsFolders.export_folder` writes a folder.
    folder_formats: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        mistakes.check_attributes(cls)

    def __init__(
        self,
        model: ModelT,
        *,
        ema_decay: float | None = None,
        ema_warmup: bool = True,
        extra_losses: Mapping[str, ExtraLoss] | None = None,
    ) -> None:
        super().__init__()
        if self.model_protocol is not None:
            require(model, self.model_protocol, f"the task {type(self).__name__}")
        self.model = model
        self.ema: ModelT | None = None
        self.adversary: Adversary | None = None
        self.network_set = NetworkSet(self, ema_decay, ema_warmup)
        self.network_set.restart_average()
        self.stepper = Stepper(self)
        self.validator = Validator(self)
        self.optimize_with(partial(torch.optim.AdamW, lr=1e-4))
        self.extra_losses = dict(extra_losses or {})
        for loss in self.extra_losses.values():
            if isinstance(loss.function, nn.Module):
                self.keep_frozen(loss.function)
        #: Of the last validation.
        self.scores: Scores | None = None
        #: What `fit_baseline` returned.
        self.baseline_state: dict[str, Tensor] = {}
        #: The config or the file that the task was built from, as far as that is known.
        self.description = Description()
        self.inference_dtype = torch.float32
        #: Set by `taskzoo.load_task`, for `taskzoo.predict`.
        self.data_for_inputs: AnyData | None = None

    # The five that a task fills in.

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

    def writer(self, folder: OutputFolder) -> Writer:
        """The object that saves what `infer` returns, which by default is what `predict` does."""
        raise UserError(f"{type(self).__name__} defines no writer, so it cannot predict to files.")

    # Networks.

    @property
    def network(self) -> ModelT:
        """The model in training; otherwise its EMA, if there is one."""
        if self.training:
            return self.model
        if self.network_set.gathered is not None:
            return cast(ModelT, self.network_set.gathered)
        return self.model if self.ema is None else self.ema

    def load_frozen(self, stage: str) -> None:
        """Load what `stage` (fit, validate or predict) needs, as `self.x = self.keep_frozen(network)`."""

    def keep_frozen(self, network: FrozenT) -> FrozenT:
        """Keep `network` on this task's device and in eval mode, out of the optimizer and checkpoints."""
        self.network_set.frozen.append(network.requires_grad_(False).eval().to(self.device))
        return network

    def load_for(self, stage: str) -> None:
        """Get ready for `stage` outside a Trainer: call `load_frozen` once, and for `fit` build any adversary."""
        self.network_set.load_for(stage)

    def initialise_model(self) -> None:
        """Give `self.model` its starting values. It follows `load_frozen("fit")`; a resumed run skips it."""

    # Training.

    def extra_terms(self, prediction: Tensor, target: Tensor) -> dict[str, Tensor]:
        """Return the user's own losses, weighted. `loss` and `validation_loss` add them to their terms."""
        return {
            name: loss.weight * loss.function(prediction, target).mean()
            for name, loss in self.extra_losses.items()
        }

    def report(self, name: str, value: Tensor) -> None:
        """From `loss`: log a scalar that is not trained on. NaN means that this batch has no value."""
        self.stepper.reported[name] = value.detach()

    def build_adversary(self) -> Adversary | None:
        """Return a new discriminator for `adversarial_terms`, or None. Only training asks; read no files here."""
        return None

    def adversarial_terms(
        self, fake: Tensor, real: Tensor, shown: Tensor | None = None, augment: Augment = unchanged
    ) -> dict[str, Tensor]:
        """From `loss`: return the model's term `gan`, and have the discriminator trained in the same step.

        There is no term in validation, since the loss of a moving opponent cannot rank checkpoints.

        Args:
            fake: what the model made, which should pass for real.
            real: samples of the real thing.
            shown: the fakes that the discriminator learns from, if they are not `fake`.
            augment: changes both kinds before the discriminator sees them. R1 is taken through it.
        """
        if self.adversary is None or not (self.training and torch.is_grad_enabled()):
            return {}
        term = self.adversary.model_loss(fake, augment)
        values = self.adversary.own_values(fake if shown is None else shown, real, augment)
        self.stepper.discriminator_losses.append(values["loss"])
        for name, value in values.items():
            self.report(f"discriminator_{name}", value)
        return {"gan": term}

    def step_loss(self, batch: BatchT) -> Tensor:
        """Return what a step differentiates: the sum of `loss`, and any discriminator's. It may be a replay."""
        return (self.stepper.recorder or self.stepper).loss(batch)

    def optimize_with(
        self,
        optimizer: OptimizerFactory,
        schedule: Schedule | TorchScheduler | None = None,
        parameters: ParameterRules | None = None,
    ) -> None:
        """Choose how the model is trained.

        Args:
            optimizer: makes the optimizer from the parameters, or from their groups if there are several.
            schedule: how the learning rate moves. By default it is left alone.
            parameters: which parameters are frozen, and which have a rate or a decay of their own.
        """
        self.optimization = Optimization(self, optimizer, schedule, parameters or ParameterRules())
        self.network_set.frozen_norms = self.optimization.rules.freeze_in(self.model)
        self.network_set.keep_eval_modes()

    # Scores.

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

    @classmethod
    def maximises(cls, metric: str) -> bool:
        return mistakes.matches(metric, cls.higher_is_better)

    def baselines(self, batch: BatchT) -> dict[str, PredictionT]:
        """Every cheap answer, by name. All are scored, and the strongest by the lead metric is the baseline."""
        answer = self.baseline(batch)
        return {} if answer is None else {self.baseline_name: answer}

    def fit_baseline(self, batches: Iterable[BatchT]) -> dict[str, Tensor]:
        """Fit the baseline on plain training batches. The result is saved, as `baseline_state`."""
        return {}

    def has_fitted_baseline(self) -> bool:
        """Whether `baseline_state` holds all that the baselines need. If not, `fit_baseline` replaces it."""
        return bool(self.baseline_state)

    def preview(self, batch: BatchT, prediction: PredictionT) -> dict[str, Tensor]:
        """Named pictures, 3 x H x W in 0..1, of at most `preview_samples` of the batch."""
        return {}

    def summary_pictures(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        """Named plots of all samples' `sample_scores`, 3 x H x W in 0..1, which `eval` saves with its previews."""
        return {}

    # Predicting.

    def infer(self, batch: Any) -> Any:
        """The answer for a batch of `DataModule.load_input`. It may turn gradients on for itself."""
        return self.predict(batch)

    def run_inference(self, function: Callable[[Any], ResultT], batch: Any) -> ResultT:
        """Call `function` in `inference_dtype`, whatever training uses."""
        return run_in_dtype(partial(function, batch), self.device, self.inference_dtype)

    # Exporting. `example_inputs` is enough for ONNX.

    def forward(self, *tensors: Tensor) -> Any:
        """The exportable graph."""
        return self.network(*tensors)

    def example_inputs(self, count: int) -> tuple[Tensor, ...]:
        """Random inputs for `forward`, as a batch of `count`."""
        raise UserError(f"{type(self).__name__} defines no example_inputs, so it has no ONNX export.")

    def signature(self) -> Signature:
        """Names and ranges of what `forward` takes and gives."""
        return Signature({"input": "as example_inputs gives it"}, {"output": "as forward gives it"})

    # Before a run. `args` are the task's arguments so far.

    @classmethod
    def recognise(cls, file: WeightsFile, args: Mapping[str, Any]) -> Imported | None:
        """Return what the first of `weight_readers` that knows the file makes of it. `args` are those typed."""
        return next(filter(None, (read(file, args) for read in cls.weight_readers)), None)

    @classmethod
    def recognise_by_library(cls, file: WeightsFile) -> Imported | None:
        """Have a library that knows many layouts translate a file that no task has recognised.

        It is not asked where the user names a model of their own, which takes the file's tensors as they are.
        """
        return None

    @classmethod
    def review(cls, args: Mapping[str, Any], data: AnyData) -> None:
        """Before a new run, and in `check`: warn about data that does not suit `args`. It writes nothing."""

    @classmethod
    def prepare(cls, args: Mapping[str, Any], data: AnyData, run_dir: Path) -> dict[str, Any]:
        """Before a new run, on rank zero: make or inspect files, and return values like `describe`'s."""
        return {}

    def adapt_weights(self, state: dict[str, Tensor], args: Mapping[str, Any]) -> dict[str, Tensor]:
        """Before fine-tuning from a task built with `args`: drop tensors that fit but mean something else."""
        return state

    # The rest are Lightning's hooks, which a task need not read.

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.load_for("fit")
            self.network_set.start()
        self.load_for("predict" if stage == "predict" else "validate")
        if stage == "fit":
            self.network_set.keep_start()
            self.validator.fit_missing_baseline()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return self.optimization.for_lightning()

    def on_fit_start(self) -> None:
        self.optimization.start()

    def on_train_batch_start(self, _batch: BatchT, index: int) -> None:
        self.stepper.begin(index)

    def training_step(self, batch: BatchT, _index: int) -> dict[str, Tensor]:
        return self.stepper.forward(batch)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Callable[[], Any] | None = None
    ) -> None:
        self.stepper.step(batch_idx, optimizer, optimizer_closure)

    def on_validation_epoch_start(self) -> None:
        self.validator.begin()

    def validation_step(self, batches: list[BatchT], _index: int) -> None:
        self.validator.step(batches)

    def on_validation_epoch_end(self) -> None:
        self.validator.end()

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batches: list[Any], _index: int) -> list[Any]:
        return [self.run_inference(self.infer, batch) for batch in batches]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saving.save(self, Checkpoint(checkpoint))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saving.load(self, Checkpoint(checkpoint))

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **keywords: Any) -> Self:
        """As in Lightning, for checkpoints of the engine and of your own Trainer. Keywords replace saved arguments.

        Give a model of your own as `model=`, since no file names code to run.
        """
        if isinstance(checkpoint_path, str | Path):
            needs_model = "model" in inspect.signature(cls).parameters and "model" not in keywords
            keywords = saved_arguments(Path(checkpoint_path), with_model=needs_model) | keywords
        return super().load_from_checkpoint(checkpoint_path, *args, **keywords)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch if device.type == "cpu" else moved(batch, device)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.network_set.keep_eval_modes()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.network_set.is_started = True
        super()._load_from_state_dict(*args, **kwargs)

    # Frozen networks are not submodules, so that no strategy shards, broadcasts, casts or saves them.

    def __setattr__(self, name: str, value: Any) -> None:
        frozen = self.network_set.frozen if "network_set" in self.__dict__ else ()
        if isinstance(value, nn.Module) and any(value is each for each in frozen):
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for network in self.network_set.frozen:
            network._apply(fn)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self


AnyTask = Task[Any, Any, Any]
