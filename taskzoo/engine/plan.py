"""The plan: a value for each `auto` of the settings, and every length in optimizer steps."""

import logging
import math
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from taskzoo.core.bounds import MAX_GLOBAL_BATCH
from taskzoo.core.data.samplers import group_size
from taskzoo.core.schedules import Length, to_steps, whole_steps
from taskzoo.core.task import AnyTask, Task
from taskzoo.core.task.optional import lead_metric_of
from taskzoo.engine.config.components import Component
from taskzoo.engine.config.nested import Config, select
from taskzoo.engine.config.settings import Compiling, Settings
from taskzoo.errors import UserError, check_at_least, check_choice

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batching:
    per_device: int
    accumulate: int
    total: int
    #: The size of the groups that a task compares, which no micro-batch may split.
    group: int = 1

    def sizes(self, share: int) -> list[int]:
        """Return the micro-batches into which `share` samples divide, largest first."""
        return [size for size in range(share, 0, -1) if share % size == 0 and size % self.group == 0]


@dataclass(frozen=True)
class Timing:
    steps_per_epoch: int
    max_steps: int
    validate_every: int
    save_every: int | None
    keep_every: int | None

    @property
    def validations(self) -> int:
        """How many the run has, besides any before its first step."""
        return math.ceil(self.max_steps / self.validate_every)

    def validates_at(self, step: int) -> bool:
        return step % self.validate_every == 0 or step == self.max_steps


@dataclass(frozen=True)
class Monitor:
    """The metric that picks `best.ckpt` and ranks sweeps."""

    metric: str
    mode: str  # min or max


@dataclass(frozen=True)
class Plan:
    """What rank zero decides before a run, and sends to the others."""

    run_dir: Path
    precision: str
    #: These two are off where they are `auto`, until the trial has decided.
    compile: Compiling
    kernels: bool
    batching: Batching
    timing: Timing
    monitor: Monitor
    #: The task and the model, with the arguments that follow from the data.
    task: Component
    model: Component
    #: The loggers and callbacks, with the run's name, id and monitor filled in.
    loggers: tuple[Component, ...]
    callbacks: tuple[Component, ...]
    checkpoint: Path | None = None  # to resume from
    baseline: dict[str, Tensor] = field(default_factory=dict)
    is_batch_fitted: bool = False  # to the device's memory


def plan_batches(settings: Settings, world_size: int) -> Batching:
    """`data.batch_size` is the most that a device takes; accumulation makes up the global batch."""
    size = settings.batch.batch_size
    total = settings.batch.global_batch_size
    accumulate = settings.trainer.accumulate_grad_batches
    if total is None:
        if size == "auto":
            raise UserError(
                "data.batch_size=auto needs data.global_batch_size, which it never changes. Set both."
            )
        total = size * accumulate * world_size
        if total > MAX_GLOBAL_BATCH:
            raise UserError(
                f"data.batch_size={size} and trainer.accumulate_grad_batches={accumulate} on {world_size} "
                f"device(s) make a global batch of {total:,}, and the limit is {MAX_GLOBAL_BATCH:,}."
            )
    parts = world_size * accumulate
    if total % parts:
        among = f"{world_size} devices" + (f" x {accumulate} accumulated batches" if accumulate > 1 else "")
        raise UserError(
            f"The global batch of {total} does not divide among {among}. Use a device count that divides it, "
            f"or set data.global_batch_size={max(1, round(total / parts)) * parts}."
        )
    group = _group(settings, total)
    most = group if size == "auto" else size  # until it is fitted
    per_device = next(
        (each for each in Batching(0, 0, total, group).sizes(total // parts) if each <= most), 0
    )
    if not per_device:
        raise UserError(
            f"data.batch_size: a device would take {min(most, total // parts)} sample(s) at a time, which splits "
            f"the groups of {group} that this task compares. Use batches that are a multiple of {group}, fewer "
            "devices, or smaller groups."
        )
    return Batching(per_device, total // (world_size * per_device), total, group)


def _group(settings: Settings, total: int) -> int:
    """Return how many samples must share a micro-batch. No device count may change that."""
    wanted = settings.data.get("kept_together")
    if not isinstance(wanted, int) or wanted < 1:  # the DataModule names such a mistake
        return 1
    group = group_size(total, min(wanted, total))
    if group < wanted:
        log.info("A global batch of %d is compared in groups of %d, and not %d.", total, group, wanted)
    return group


def limited(limit: float | None, steps: int) -> int:
    """Apply a limit such as `trainer.limit_train_batches`: a number of steps, or a share of them."""
    if not limit:
        return steps
    return min(steps, limit) if isinstance(limit, int) else math.ceil(limit * steps)


def plan_timing(settings: Settings, batching: Batching, samples: int) -> Timing:
    trainer = settings.trainer
    per_epoch = limited(trainer.limit_train_batches, math.ceil(samples / batching.total))

    def period(key: str, length: Length) -> int:
        steps = to_steps(key, length, per_epoch)
        check_at_least(key, steps)
        return steps

    def optional_period(key: str, length: Length | None) -> int | None:
        return None if length is None else period(key, length)

    lengths = []
    if trainer.max_steps is not None and trainer.max_steps != -1:
        lengths.append(to_steps("trainer.max_steps", trainer.max_steps, per_epoch))
    if trainer.max_epochs is not None and trainer.max_epochs != -1:
        check_at_least("trainer.max_epochs", trainer.max_epochs, 0)
        lengths.append(whole_steps("trainer.max_epochs", trainer.max_epochs, trainer.max_epochs * per_epoch))
    if trainer.fast_dev_run:
        lengths = [int(trainer.fast_dev_run)]
    if not lengths:
        raise UserError("The run has no length. Set trainer.max_steps or trainer.max_epochs.")
    interval_key, interval = (
        ("trainer.check_val_every_n_epoch", f"{trainer.check_val_every_n_epoch}ep")
        if trainer.check_val_every_n_epoch
        else ("trainer.val_check_interval", trainer.val_check_interval)
    )
    return Timing(
        steps_per_epoch=per_epoch,
        max_steps=min(lengths),
        validate_every=period(interval_key, interval),
        save_every=optional_period("checkpoint.every", settings.checkpoint.every),
        keep_every=optional_period("checkpoint.keep_every", settings.checkpoint.keep_every),
    )


def direction(key: str, mode: str, task: type[AnyTask], metric: str) -> str:
    """Return min or max for a metric, given the value of the `mode` key beside it."""
    check_choice(key, mode, ("auto", "min", "max"))
    if mode != "auto":
        return mode
    return "max" if task.maximises(metric.removeprefix("val/")) else "min"


def plan_monitor(settings: Settings) -> Monitor:
    task = settings.task.subclass_of(Task)
    metric = (settings.checkpoint.monitor or lead_metric_of(task, settings.task.arguments)).removeprefix(
        "val/"
    )
    return Monitor(metric, direction("checkpoint.mode", settings.checkpoint.mode, task, metric))


def recorded_config(settings: Settings, plan: Plan) -> Config:
    """Return a run's `config.yaml`: the settings with the plan's choices, which a resumed run must keep."""
    config = settings.as_config()
    config |= {
        "run_dir": str(plan.run_dir),
        "resume": None,
        "precision": plan.precision,
        "compile": plan.compile,
        "kernels": plan.kernels,
    }
    config["checkpoint"] |= {"monitor": plan.monitor.metric, "mode": plan.monitor.mode}
    config["trainer"] |= {
        "max_steps": plan.timing.max_steps,
        "max_epochs": None,
        "accumulate_grad_batches": 1,
    }
    config["data"]["global_batch_size"] = plan.batching.total
    if settings.trainer.accumulate_grad_batches > 1 or plan.is_batch_fitted:
        config["data"]["batch_size"] = plan.batching.per_device
    for component in (plan.task, plan.model, *plan.loggers, *plan.callbacks):
        select(config, component.key).update(component.arguments)
    return settings.as_record(config)
