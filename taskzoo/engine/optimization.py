"""Builds what a task is optimised with: the optimizer, its schedule and the rules for its parameters."""

import inspect
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from taskzoo.core.bounds import BelowOne, Betas, Epsilon, Fraction, LearningRate, WeightDecay, bounded
from taskzoo.core.parameters import GroupRule, OptimizerFactory, ParameterRules
from taskzoo.core.rates import TorchScheduler
from taskzoo.core.schedules import Schedule
from taskzoo.core.task import Task
from taskzoo.engine.config.components import Component, is_node, nodes_in
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.plan import Timing, direction
from taskzoo.errors import UserError

log = logging.getLogger(__name__)

#: Beside a torch scheduler's own arguments, these keys say when it is stepped.
STEPPING_KEYS = ("interval", "monitor")


def optimizer_factory(optimizer: Component) -> OptimizerFactory:
    """Return the maker of the optimizer, having tried it on a stand-in parameter."""
    if optimizer.target.startswith("torch.optim."):
        optimizer = _within_ranges(optimizer)
    arguments = optimizer.arguments
    optimizer = optimizer.with_values(
        **{
            key: tuple(each)
            for key, each in arguments.items()
            if isinstance(each, list) and not any(map(is_node, each))
        }
    )
    can_fuse = (
        optimizer.is_a(torch.optim.Adam) or optimizer.is_a(torch.optim.SGD)
    ) and optimizer.factory.__module__.startswith("torch.")
    if can_fuse and "fused" not in arguments and not arguments.get("foreach"):
        optimizer = optimizer.with_values(fused=True)
    make = partial(optimizer.build, Optimizer)
    trial = make([nn.Parameter(torch.zeros(2, 2))])
    closure = inspect.signature(trial.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise UserError(
            f"optimizer={optimizer.name} computes the loss several times a step, which cannot work with "
            "accumulation and exact resuming. Choose an optimizer that needs one gradient."
        )
    return make


@bounded("optimizer")
def _check_torch_arguments(
    lr: LearningRate = 0,
    betas: Betas = (0, 0),
    eps: Epsilon | Sequence[Epsilon | None] = 1,
    weight_decay: WeightDecay = 0,
    momentum: BelowOne = 0,
    dampening: Fraction = 0,
    **others: object,
) -> None:
    """torch's optimizers state no ranges, and some of them take a wrong value and fail only at their first step."""


def _within_ranges(optimizer: Component) -> Component:
    """Check one of torch's optimizers. Its betas become floats, as it refuses a mixture such as [0,0.99]."""
    optimizer.check()
    _check_torch_arguments(
        **{name: each for name, each in optimizer.arguments.items() if not any(nodes_in(each))}
    )
    betas = optimizer.get("betas")
    return optimizer.with_values(betas=list(map(float, betas))) if isinstance(betas, list) else optimizer


def build_schedule(settings: Settings, timing: Timing) -> Schedule | TorchScheduler:
    """Return the run's schedule, having said which lengths the run is too short for."""
    schedule = _schedule(settings, timing)
    if timing.max_steps and not settings.trainer.fast_dev_run:
        _warn_of_unreached(settings, timing, schedule)
    return schedule


def _warn_of_unreached(settings: Settings, timing: Timing, schedule: Schedule | TorchScheduler) -> None:
    """Warn of lengths that the run ends before. It goes on, since a short trial of a full recipe has them too."""
    late = []
    if isinstance(schedule, Schedule) and schedule.warmup_steps >= timing.max_steps:
        log.warning(
            "scheduler.warmup=%s lasts %s steps and the run only %s, so the rate gets no further than %.3g times "
            "optimizer.lr. Unless this is a trial, shorten it, as in scheduler.warmup=5%%.",
            schedule.warmup,
            f"{schedule.warmup_steps:,}",
            f"{timing.max_steps:,}",
            schedule.factor(timing.max_steps - 1),
        )
    elif isinstance(schedule, Schedule):
        late += schedule.unreached(timing.validations)
    if timing.keep_every and timing.keep_every > timing.max_steps:
        late.append(f"checkpoint.keep_every={settings.checkpoint.keep_every}")
    for name, steps in (("min_steps", 1), ("min_epochs", timing.steps_per_epoch)):
        if (least := getattr(settings.trainer, name)) and least * steps > timing.max_steps:
            late.append(f"trainer.{name}={least}")
    for callback in settings.callbacks:
        if isinstance(patience := callback.get("patience"), int) and patience >= timing.validations:
            late.append(f"{callback.key}.patience={patience}")
    if late:
        log.warning(
            "The run has %s steps and %s validation(s), so it ends before it reaches %s.",
            f"{timing.max_steps:,}",
            f"{timing.validations:,}",
            "; ".join(late),
        )


def _schedule(settings: Settings, timing: Timing) -> Schedule | TorchScheduler:
    scheduler = settings.scheduler
    if not scheduler.takes("optimizer") and not scheduler.is_a(LRScheduler):
        if scheduler.get("mode") is not None and scheduler.takes("monitor"):
            task = settings.task.subclass_of(Task)
            mode = direction(
                "scheduler.mode", scheduler.get("mode"), task, scheduler.get("monitor") or "loss"
            )
            scheduler = scheduler.with_values(mode=mode)
        schedule = scheduler.build(Schedule)
        schedule.bind(timing.max_steps, timing.steps_per_epoch)
        return schedule
    stepping = {
        key: scheduler.get(key) for key in STEPPING_KEYS if scheduler.get(key) and not scheduler.takes(key)
    }
    return TorchScheduler(partial(_torch_scheduler, scheduler.without(*stepping)), **stepping)


def _torch_scheduler(scheduler: Component, optimizer: Optimizer) -> LRScheduler:
    """Schedulers inside another, as SequentialLR has them, get the same optimizer."""

    def built(key: str, value: Any) -> Any:
        inner = Component.of(key, value, label="") if is_node(value) else None
        return _torch_scheduler(inner, optimizer) if inner and inner.is_a(LRScheduler) else None

    inner = {}
    for name, value in scheduler.arguments.items():
        key = f"{scheduler.key}.{name}"
        members = [built(key, each) for each in (value if isinstance(value, list) else [value])]
        if members and all(members):
            inner[name] = members if isinstance(value, list) else members[0]
    if scheduler.takes("optimizer"):
        return scheduler.build(LRScheduler, optimizer=optimizer, **inner)
    return scheduler.build(LRScheduler, optimizer, **inner)


def parameter_rules(settings: Settings) -> ParameterRules:
    given = settings.parameters
    groups = {name: GroupRule(**each.model_dump()) for name, each in given.groups.items() if each is not None}
    return ParameterRules(given.freeze, given.no_decay, groups, given.layer_decay)


def recipe(settings: Settings) -> dict[str, Any]:
    """The settings that decide the rates. While they stay the same, a resumed run takes the saved rates."""
    config = settings.as_config()
    return {key: config[key] for key in ("optimizer", "scheduler", "parameters")}
