"""Every private name of Lightning that taskzoo uses. Importing this module checks that they all exist."""

import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any, Protocol

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import StochasticWeightAveraging
from pytorch_lightning.plugins.precision import Precision
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy
from torch import Tensor
from torch.optim import Optimizer

from taskzoo.core.step.loop import LoopPolicy
from taskzoo.core.task import AnyTask
from taskzoo.errors import UserError

#: By the class that has them: methods that we call or override, and attributes that its constructor sets.
PRIVATE_NAMES = {
    "Trainer": ("_signal_connector", "_logger_connector"),
    "callbacks.StochasticWeightAveraging": ("_model_contains_batch_norm", "_scheduler_state"),
    "loops.fit_loop._FitLoop": (
        "_can_stop_early",
        "_data_source",
        "_combined_loader",
        "epoch_progress",
        "on_advance_start",
        "on_run_end",
        "setup_data",
        "done",
    ),
    "loops.training_epoch_loop._TrainingEpochLoop": (
        "_batches_that_stepped",
        "_broadcast_sigterm_tensor",
        "_should_accumulate",
        "_should_check_val_fx",
        "automatic_optimization",
        "batch_progress",
        "on_advance_end",
        "on_run_start",
        "reset",
        "val_loop",
        "done",
    ),
    "plugins.precision.Precision": ("_after_closure",),
    "strategies.DeepSpeedStrategy": ("_init_deepspeed_distributed",),
    "trainer.connectors.logger_connector.logger_connector._LoggerConnector": (
        "_first_loop_iter",
        "log_metrics",
    ),
    "trainer.connectors.signal_connector._SignalConnector": ("register_signal_handlers",),
}


def missing_names() -> list[str]:
    """Overriding a method that is gone, or setting an attribute that nothing reads, would fail in silence."""
    missing = []
    for path, names in PRIVATE_NAMES.items():
        try:
            owner = pkgutil.resolve_name(f"pytorch_lightning.{path}")
        except (ImportError, AttributeError):
            missing.append(path)
            continue
        constructor = inspect.unwrap(owner.__init__)
        used_by_constructor = constructor.__code__.co_names if inspect.isfunction(constructor) else ()
        missing += [
            f"{path}.{name}" for name in names if not hasattr(owner, name) and name not in used_by_constructor
        ]
    return missing


if _missing := missing_names():
    raise UserError(
        f"pytorch-lightning {metadata.version('pytorch-lightning')} lacks {', '.join(_missing)}, which taskzoo uses. "
        "Install a version that it supports: pip install 'pytorch-lightning>=2.6,<2.7'"
    )

from pytorch_lightning.loops.fit_loop import _FitLoop  # noqa: E402
from pytorch_lightning.loops.training_epoch_loop import _TrainingEpochLoop  # noqa: E402


class LoopController(Protocol):
    """Decides when to validate, save and stop. It is asked after all hooks have run, so that a
    checkpoint holds what every callback did.
    """

    def after_step(self, trainer: Trainer) -> bool:
        """Return whether to validate now."""

    def after_validation(self, trainer: Trainer) -> None: ...

    def after_training(self, trainer: Trainer) -> bool:
        """Return whether to validate once more."""


class _Epochs:
    """Cuts one pass of a loader into epochs, so that its workers run on from one into the next."""

    def __init__(self, loader: Any, batches_per_epoch: int) -> None:
        self.loader = loader
        self.batches_per_epoch = batches_per_epoch
        self.batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        return self.batches_per_epoch

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self.batches is None:
            self.batches = iter(self.loader)
        return next(self.batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)  # its `dataset`, say


class _ControlledEpochLoop(_TrainingEpochLoop):
    controller: LoopController
    batches_done = 0  # of the epoch in which a resumed run begins
    validation_pending = False

    def reset(self) -> None:
        super().reset()
        done = self.batches_done
        self.batches_done = 0
        _count(self.batch_progress.current, done)

    def on_run_start(self, data_fetcher: Any) -> None:
        super().on_run_start(data_fetcher)
        if self.validation_pending:
            self.validation_pending = False
            self.validate()

    @property
    def done(self) -> bool:
        is_between_steps = self.batch_progress.current.ready % self.trainer.accumulate_grad_batches == 0
        return is_between_steps and super().done

    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        if not self._should_accumulate() and self.controller.after_step(self.trainer):
            self.validate()

    def validate(self) -> None:
        trainer = self.trainer
        trainer.validating = True
        position_in_epoch = trainer._logger_connector._first_loop_iter
        trainer.lightning_module.on_validation_model_zero_grad()
        self.val_loop.run()
        trainer.training = True
        trainer._logger_connector._first_loop_iter = position_in_epoch
        self.controller.after_validation(trainer)

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return False

    def _broadcast_sigterm_tensor(self) -> None:
        """Lightning's would make the host wait for the GPU in every step."""


class _ControlledFitLoop(_FitLoop, LoopPolicy):
    epoch_loop: _ControlledEpochLoop
    batches_per_epoch: int
    is_in_resumed_epoch = False

    def bind_schedule(self, task: AnyTask) -> None:
        """The plan has bound it."""

    def log_training(self, task: AnyTask, values: Mapping[str, Tensor]) -> None:
        """Only callbacks get single batches. The loggers get the means of the step's sums, from `Reporter`."""
        self.trainer.callback_metrics.update(values)

    def log_validation(self, task: AnyTask, metrics: Mapping[str, float]) -> None:
        """Only callbacks get these here. `Reporter` logs them, and `Supervisor` shows them to the schedule."""
        task.log_dict({f"val/{name}": value for name, value in metrics.items()}, logger=False)

    def setup_data(self) -> None:
        if self._combined_loader is None:
            self._epochs = _Epochs(self._data_source.dataloader(), self.batches_per_epoch)
            self._data_source.instance = self._epochs
        super().setup_data()

    @property
    def done(self) -> bool:
        return not self.is_in_resumed_epoch and super().done

    def on_advance_start(self) -> None:
        if self.is_in_resumed_epoch:  # its start hooks ran before the checkpoint, and its end hooks did not
            self.is_in_resumed_epoch = False
            # A progress bar has no saved state to go on from.
            if (bar := self.trainer.progress_bar_callback) is not None:
                bar.on_train_epoch_start(self.trainer, self.trainer.lightning_module)
        else:
            super().on_advance_start()

    def on_run_end(self) -> None:
        self._epochs.batches = None  # which ends the loader's workers
        super().on_run_end()
        if self.epoch_loop.controller.after_training(self.trainer):
            self.epoch_loop.validate()


def _count(tracker: Any, count: int) -> None:
    for stage in vars(tracker):
        setattr(tracker, stage, count)


def install_loops(
    trainer: Trainer,
    controller: LoopController,
    steps_per_epoch: int,
    step: int = 0,
    validate_first: bool = False,
) -> None:
    """Have `trainer` begin at `step`, and leave validating, saving and stopping to `controller`.

    Lightning's own resume counts micro-batches, which would tie a run to its device count.
    """
    fit_loop = _ControlledFitLoop(trainer, trainer.min_epochs, trainer.max_epochs)
    fit_loop.epoch_loop = epoch_loop = _ControlledEpochLoop(trainer, trainer.min_steps, trainer.max_steps)
    trainer.fit_loop = fit_loop
    epoch_loop.controller = controller
    fit_loop.batches_per_epoch = steps_per_epoch * trainer.accumulate_grad_batches
    if step:
        epoch = (step - 1) // steps_per_epoch
        fit_loop.is_in_resumed_epoch = True
        for tracker in (fit_loop.epoch_progress.current, fit_loop.epoch_progress.total):
            _count(tracker, epoch)
        fit_loop.epoch_progress.increment_ready()
        fit_loop.epoch_progress.increment_started()
        epoch_loop.batches_done = (step - epoch * steps_per_epoch) * trainer.accumulate_grad_batches
        epoch_loop.validation_pending = validate_first
        epoch_loop._batches_that_stepped = step
        _count(epoch_loop.batch_progress.total, step * trainer.accumulate_grad_batches)
        _count(epoch_loop.automatic_optimization.optim_progress.optimizer.step.total, step)
    _log_at_global_step(trainer)


def _log_at_global_step(trainer: Trainer) -> None:
    """Lightning files what `self.log` gets under the step before, which would not line up with our numbers."""
    log_metrics = trainer._logger_connector.log_metrics

    def log_at_global_step(metrics: Any, step: int | None = None) -> None:
        log_metrics(metrics, trainer.global_step if step is None and "step" not in metrics else step)

    trainer._logger_connector.log_metrics = log_at_global_step  # type: ignore[method-assign]


def leave_signals_alone(trainer: Trainer) -> None:
    """Lightning's handlers save nothing, and hang if a signal reaches only some ranks."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


def may_stop_early(trainer: Trainer) -> bool:
    return trainer.fit_loop._can_stop_early


def run_hooks_before_step(plugin: Precision, task: LightningModule, optimizer: Optimizer) -> None:
    plugin._after_closure(task, optimizer)


def has_begun(averaging: StochasticWeightAveraging) -> bool:
    """Whether its restored state is from after it took over the rate."""
    return averaging._scheduler_state is not None


def skip_batchnorm_epoch(averaging: StochasticWeightAveraging, trainer: Trainer) -> None:
    """Call off the epoch that it adds to the run, for new BatchNorm statistics."""
    if averaging._model_contains_batch_norm and trainer.fit_loop.max_epochs is not None:
        averaging._model_contains_batch_norm = False
        trainer.fit_loop.max_epochs -= 1


class DeepSpeedWithoutCudaCheck(DeepSpeedStrategy):
    def setup_environment(self) -> None:
        DDPStrategy.setup_environment(self)

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        self._init_deepspeed_distributed()
