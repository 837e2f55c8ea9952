"""The recorded step: which runs can have it, and when a micro-batch is recorded, replayed or run plainly.

A replay repeats kernels and runs no Python. `graph.py` has one recording, and `freezing.py` finds what it would miss.
"""

import inspect
import logging
from collections.abc import Hashable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from taskzoo.core.step.loop import trainer_of
from taskzoo.core.task import AnyTask
from taskzoo.engine.config.components import import_target, nodes_in
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.distributed.strategies import strategy_class
from taskzoo.engine.fast.freezing import layout_of, shape_of
from taskzoo.engine.fast.graph import Recording

log = logging.getLogger(__name__)

#: Of phases and batch shapes. Each recording holds a batch and a copy of the gradients.
MOST_RECORDINGS = 8
#: Their losses and callbacks keep no Python state that a step reads.
KNOWN_LIBRARIES = ("taskzoo", "torch", "pytorch_lightning")


def obstacle(task: AnyTask, settings: Settings, world_size: int) -> str | None:
    """Say why this run cannot be recorded, in words that follow "cannot work", or return None."""
    # Collectives inside a graph have not been shown to work, and recomputing rewinds the random state.
    obstacles = {
        "without an NVIDIA GPU": not has_cuda_graphs(settings),
        "with strategy.stage=3": strategy_class(settings).shards_weights(settings),
        "with activation_checkpointing=true": settings.activation_checkpointing,
        "with trainer.detect_anomaly=true": settings.trainer.detect_anomaly,
        "with BatchNorm that several devices share (trainer.sync_batchnorm)": world_size > 1
        and _shares_batchnorm(task, settings),
    }
    for role, code in _code_in_a_step(task, settings):
        obstacles[f"with {role} {code.__name__}, which does not set recordable = True"] = not _has_asked(code)
    return next((text for text, is_there in obstacles.items() if is_there), None)


def has_cuda_graphs(settings: Settings) -> bool:
    return settings.trainer.accelerator != "cpu" and torch.cuda.is_available()


def _shares_batchnorm(task: AnyTask, settings: Settings) -> bool:
    kind = _BatchNorm if settings.trainer.sync_batchnorm else nn.SyncBatchNorm
    frozen = set(task.network_set.frozen_norms)
    return any(isinstance(each, kind) and each not in frozen for each in _modules_of(task, frozen=False))


def _code_in_a_step(task: AnyTask, settings: Settings) -> Iterator[tuple[str, Any]]:
    """Yield each class or function that a user can choose, and that runs in a step or could change what does."""
    yield "the task", type(task)
    yield "the model", type(task.model)
    for loss in task.extra_losses.values():
        function = loss.function.func if isinstance(loss.function, partial) else loss.function
        yield "the loss", function if inspect.isroutine(function) else type(function)
    for callback in settings.callbacks:
        yield "the callback", callback.factory
        for node in nodes_in(callback.arguments):
            yield "the callback", import_target(callback.key, node["_target_"])


def _has_asked(code: Any) -> bool:
    """A subclass must ask for itself, since it may add what a replay would miss."""
    is_known = str(code.__module__).partition(".")[0] in KNOWN_LIBRARIES
    return bool(getattr(code, "__dict__", {}).get("recordable", is_known))


def _modules_of(task: AnyTask, frozen: bool = True) -> list[nn.Module]:
    """Return every module that a training step may run."""
    averaged = set(() if task.ema is None else task.ema.modules())
    networks = [task, *(task.network_set.frozen if frozen else ())]
    return [each for network in networks for each in network.modules() if each not in averaged]


def record_steps(task: AnyTask, scaler: torch.amp.GradScaler | None = None) -> None:
    """From now on, `task.step_loss` records each phase and batch shape once, and then replays it.

    Under float16 without a Trainer, pass the `scaler` that will scale the loss.
    """
    task.stepper.recorder = StepRecorder(task, scaler)


class StepRecorder:
    """A task's recordings. They share one memory pool, since each replay is used up before the next begins."""

    def __init__(self, task: AnyTask, scaler: torch.amp.GradScaler | None) -> None:
        self.task = task
        self.scaler = scaler
        self.recordings: dict[Hashable, Recording] = {}
        self._seen: set[Hashable] = set()
        self._modules: list[nn.Module] = []
        self._layout: list[Hashable] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a graph cannot be copied, so a copy of the task runs plainly

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    @cached_property
    def _loss_gradient(self) -> Tensor:
        return torch.ones((), device=self.task.device)

    def loss(self, batch: Any) -> Tensor:
        task = self.task
        if not (task.training and torch.is_grad_enabled()):
            return task.stepper.loss(batch)
        if layout_of(self._modules) != self._layout:
            self.release()
        device = task.device
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        kind = (task.stepper.phase, shape_of(batch, device), autocast)
        if kind not in self._seen and len(self._seen) == MOST_RECORDINGS:
            log.warning("Steps are no longer recorded: they have over %d shapes or phases.", MOST_RECORDINGS)
            self.release()
            task.stepper.recorder = None
            return task.stepper.loss(batch)
        self._loss_gradient.copy_(self._expected_gradient())
        if kind not in self.recordings:
            self._record(kind, batch)
        loss, task.stepper.reported = self.recordings[kind].replay(batch)
        return loss

    def _expected_gradient(self) -> Tensor:
        """What the loss will get from Lightning. Applied only after the backward pass, float16 would underflow."""
        trainer = trainer_of(self.task)
        scaler = self.scaler or (trainer and getattr(trainer.precision_plugin, "scaler", None))
        one = torch.ones_like(self._loss_gradient)
        return (scaler.scale(one) if scaler else one) / (trainer.accumulate_grad_batches if trainer else 1)

    def _record(self, kind: Hashable, batch: Any) -> None:
        is_new = kind not in self._seen
        if (
            is_new
        ):  # its warm-up needs a step's memory outside the pool. The others are recorded again when due
            self.release()
        self._modules = _modules_of(self.task)
        recording = Recording(self.task, self._modules, batch, self._loss_gradient, self._stream)
        other = next(iter(self.recordings.values()), None)
        if is_new:
            recording.rehearse()
        elif other is None:
            recording.warm_up()
        recording.capture(beside=other)
        self.recordings[kind] = recording
        self._seen.add(kind)
        self._layout = layout_of(self._modules)

    def release(self) -> None:
        self.recordings.clear()
