"""Everything before a run's first step. Rank zero makes the plan; the others build from it."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger

from taskzoo.core.checkpoint import Checkpoint
from taskzoo.core.data import AnyData
from taskzoo.core.data.listing import Listing
from taskzoo.core.data.listing_cache import list_for_training
from taskzoo.core.data.seen import Seen
from taskzoo.core.optim.optimization import auxiliary_parameters
from taskzoo.core.task import AnyTask, Task
from taskzoo.core.task.optional import AdaptsArguments
from taskzoo.core.weights import load_exactly
from taskzoo.engine import build, hardware, idle, lora, optimization
from taskzoo.engine.callbacks.users import build_callbacks, plan_callbacks
from taskzoo.engine.checkpoint import files
from taskzoo.engine.checkpoint.weights import Weights, read_named
from taskzoo.engine.config.components import Component
from taskzoo.engine.config.nested import Config
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.configure import Invocation
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.distributed.strategies import strategy_class
from taskzoo.engine.loggers.chosen import build_loggers, plan_loggers
from taskzoo.engine.plan import Batching, Plan, limited, plan_batches, plan_monitor, plan_timing
from taskzoo.engine.recall import split_record_of
from taskzoo.engine.run import console
from taskzoo.engine.run.folder import RunFolder
from taskzoo.engine.run.progress import RunProgress
from taskzoo.errors import UserError
from taskzoo.io import mirrors

log = logging.getLogger(__name__)

SKIP_LOG = "skipped.txt"


@dataclass(frozen=True)
class Prepared:
    """What one rank has built."""

    settings: Settings
    plan: Plan
    data: AnyData
    task: AnyTask
    callbacks: list[Callback]
    loggers: list[Logger]
    checkpoint: Checkpoint | None
    progress: RunProgress
    #: Whether a resumed run found other training files than it had. Only rank zero knows.
    data_has_changed: bool = False


def decide(invocation: Invocation, cluster: Cluster, folder: RunFolder) -> Prepared:
    """Check everything that can be checked, on rank zero, writing nothing that marks the folder as a run's."""
    settings = invocation.settings
    is_new = not (folder.path / "config.yaml").is_file()
    if settings.needs_weights and not (settings.weights or settings.from_scratch):
        raise UserError(
            f"This recipe fine-tunes {settings.needs_weights}. Add weights=FILE, or from_scratch=true."
        )
    precision = hardware.choose_precision(settings.precision, cluster.accelerator, training=True)
    strategy = strategy_class(settings)
    strategy.check(settings, cluster, precision)
    batching = plan_batches(settings, cluster.world_size)
    monitor = plan_monitor(settings)
    data = build.build_data(settings, batch_size=batching.per_device)
    data.skip_log = folder.path / SKIP_LOG
    _list_data(data, invocation, batching, folder)
    idle.check_data(settings, data)
    data_has_changed = _has_changed(data, folder)
    timing = plan_timing(settings, batching, len(data.items["train"]))
    optimization.optimizer_factory(settings.optimizer)  # before `prepare`, which may take minutes
    task, model = settings.task, settings.model
    if is_new:
        task.subclass_of(Task).review(task.arguments, data)
        task, model = learn_from_data(settings, data, folder.path, invocation.weights)
    checkpoint = files.newest_whole(folder.checkpoints)
    plan = Plan(
        run_dir=folder.path,
        precision=precision,
        compile=False if settings.compile == "auto" else settings.compile,
        kernels=settings.kernels is True,
        batching=batching,
        timing=timing,
        monitor=monitor,
        task=task,
        model=model,
        loggers=plan_loggers(settings.logger, folder.path, settings),
        callbacks=plan_callbacks(settings.callbacks, monitor),
        checkpoint=checkpoint.path if checkpoint else None,
    )
    prepared = _assemble(invocation, plan, data, checkpoint)
    if prepared.progress.step > timing.max_steps:
        raise UserError(
            f"trainer.max_steps={timing.max_steps}, but the run is at step {prepared.progress.step}. Raise it."
        )
    if prepared.task.adversary is not None:
        strategy.check_adversarial(settings)
    _fit_baseline(prepared.task, data, cluster)
    plan = replace(plan, baseline=prepared.task.baseline_state)
    return replace(prepared, plan=plan, data_has_changed=data_has_changed)


def follow(invocation: Invocation, plan: Plan, listing: Listing[Any] | None = None) -> Prepared:
    """Build on another rank what rank zero has built. `listing` is its data, where that could be sent."""
    settings = invocation.settings
    data = build.build_data(settings, batch_size=plan.batching.per_device)
    data.skip_log = plan.run_dir / SKIP_LOG
    if listing is not None:
        data.listing = listing
    else:
        _list_data(data, invocation, plan.batching, RunFolder(plan.run_dir))
    checkpoint = files.read_checkpoint(plan.checkpoint) if plan.checkpoint else None
    prepared = _assemble(invocation, plan, data, checkpoint)
    prepared.task.baseline_state = plan.baseline
    return prepared


def _list_data(data: AnyData, invocation: Invocation, batching: Batching, folder: RunFolder) -> None:
    """Find the samples, and split them as the run in `folder` has, if it has begun."""
    settings = invocation.settings
    if split := _recorded_split(folder):
        data.listing_rules = split.get("listing_rules", 1)
        data.seen = Seen.in_record(split)
    elif invocation.weights is not None:
        data.seen = Seen.in_record(split_record_of(invocation.weights, settings))
    list_for_training(data, split.get("held_out", []))
    if overfit := settings.trainer.overfit_batches:
        steps = limited(overfit, math.ceil(len(data.items["train"]) / batching.total))
        data.listing = data.listing.with_split("train", data.items["train"][: steps * batching.total])


def _recorded_split(folder: RunFolder) -> Config:
    return dict(folder.read("split.json", {})) if (folder.path / "config.yaml").is_file() else {}


def _has_changed(data: AnyData, folder: RunFolder) -> bool:
    """Compare the data with what the run in `folder` had, if it has begun."""
    if not (split := _recorded_split(folder)):
        return False
    if data.held_out and not split["held_out"] and folder.checkpoints.is_dir():
        raise UserError(
            "The run's validation data is gone, and files held out now would be ones that it has trained on. "
            "Put it back, or name it with data.val_root."
        )
    then = split.get("urls", {})
    if changed := [url for url, version in mirrors.versions().items() if then.get(url, version) != version]:
        log.warning(
            "Files at %s were added, removed or written again since the run began.", ", ".join(changed)
        )
    if split["fingerprint"] == data.listing.fingerprint:
        return False
    log.warning("The training files have changed since the run began, so it will not match an unbroken run.")
    return True


def learn_from_data(
    settings: Settings, data: AnyData, folder: Path, weights: Weights | None = None
) -> tuple[Component, Component]:
    """Return the task and the model, with the arguments that follow from the data, files and `weights`."""
    described = data.describe()
    task = settings.task.with_known(described)
    task_class = task.subclass_of(Task)
    prepared = task_class.prepare(task.arguments, data, folder)
    idle.check_learnt(settings, described | prepared)
    task = task.with_known(prepared)
    if weights and weights.description.task and isinstance(task_class, AdaptsArguments):
        task = task.with_values(**task_class.adapt_arguments(task.arguments, weights.description.task.args))
    return task, settings.model.with_known(described | prepared)


def _fit_baseline(task: AnyTask, data: AnyData, cluster: Cluster) -> None:
    if task.validator.needs_baseline_fit:
        task.to(cluster.device)  # fitting may run a frozen network
        task.baseline_state = task.fit_baseline(data.plain_training_batches(task.baseline_samples))


def ready_task(invocation: Invocation, plan: Plan, checkpoint: Checkpoint | None) -> AnyTask:
    """Build the task, with the weights that its first step will find."""
    settings = invocation.settings
    task = build.build_task(plan.task, plan.model, settings.seed, checkpoint)
    if not list(task.parameters()):
        raise UserError(f"model: {type(task.model).__name__} has nothing to train. Choose another model.")
    schedule = optimization.build_schedule(settings, plan.timing)
    idle.check_training(settings, schedule)
    task.optimize_with(
        optimization.optimizer_factory(settings.optimizer), schedule, optimization.parameter_rules(settings)
    )
    task.load_for("fit")
    if checkpoint is None:
        task.network_set.start(is_fine_tuning=bool(settings.weights))
    task.load_for("validate")
    idle.check_task(settings, task)
    reset: frozenset[str] = frozenset()
    if checkpoint is None and settings.weights:
        weights = invocation.weights or read_named(str(settings.weights), invocation.request)
        reset = build.load_for_fine_tuning(task, weights)
    if rank := settings.parameters.lora_rank:
        lora.add_adapters(task.model, rank, reset if checkpoint is None else lora.trained_whole(checkpoint))
    task.network_set.restart_average()
    if checkpoint is not None:
        _load_checkpoint(task, checkpoint)
    return task


def _assemble(invocation: Invocation, plan: Plan, data: AnyData, checkpoint: Checkpoint | None) -> Prepared:
    settings = invocation.settings
    task = ready_task(invocation, plan, checkpoint)
    _try_optimizer(task, settings)
    return Prepared(
        settings,
        plan,
        data,
        task,
        build_callbacks(plan.callbacks, plan.run_dir),
        build_loggers(plan.loggers, plan.run_dir, settings),
        checkpoint,
        RunProgress(**checkpoint.progress) if checkpoint else RunProgress(),
    )


def _load_checkpoint(task: AnyTask, checkpoint: Checkpoint) -> None:
    if (task.ema is not None) != checkpoint.has_average:
        raise UserError(
            "task.ema_decay: resuming cannot switch the EMA on or off. Fine-tune with weights= instead."
        )
    if (task.adversary is not None) != bool(checkpoint.discriminator):
        raise UserError(
            "task.losses: resuming cannot switch the adversarial loss on or off. Fine-tune with weights= instead."
        )
    if bool(auxiliary_parameters(task)) != bool(checkpoint.auxiliary):
        raise UserError(
            "task.losses: resuming cannot switch a loss with parameters of its own on or off. "
            "Fine-tune with weights= instead."
        )
    load_exactly(task, checkpoint.state, checkpoint.path)
    task.on_load_checkpoint(checkpoint.contents)


def _try_optimizer(task: AnyTask, settings: Settings) -> None:
    """Find a mistake in the groups or the scheduler now, while only one process is there to report it."""
    if not task.automatic_optimization:
        raise UserError(
            f"{type(task).__name__} turns automatic_optimization off, which breaks accumulation, the EMA and "
            "exact resuming. Return all terms from loss, with parameters.groups for separate rates and "
            "build_adversary for a discriminator."
        )
    if type(task).configure_optimizers is not Task.configure_optimizers:
        log.info(
            "%s has its own configure_optimizers, which decides what optimizer= and parameters= do.",
            type(task).__name__,
        )
        return
    optimizer = task.optimization.build_optimizer()
    if (scheduler := task.optimization.torch_scheduler) is not None:
        files.check_readable(scheduler.make(optimizer).state_dict(), settings.scheduler.target)
    if len(optimizer.param_groups) > 1 or not all(each.requires_grad for each in task.model.parameters()):
        sizes = [sum(each.numel() for each in group["params"]) for group in optimizer.param_groups]
        log.info("Training %s parameters, in %d group(s).", console.count(sum(sizes)), len(sizes))


def headline(prepared: Prepared, cluster: Cluster) -> str:
    """Say what will run."""
    settings = prepared.settings
    plan = prepared.plan
    items = prepared.data.items
    parameters = sum(each.numel() for each in prepared.task.model.parameters())
    strategy = settings.strategy.name + (
        f" stage {settings.strategy.stage}" if settings.strategy.stage else ""
    )
    accumulating = f" (accumulating {plan.batching.accumulate})" if plan.batching.accumulate > 1 else ""
    parts = [
        f"task {settings.task.name}",
        f"preset {settings.preset}",
        f"{len(items['train']):,} training and {len(items['val']):,} validation samples",
        f"{console.count(parameters)} parameters",
        cluster.in_words() + ("" if strategy == "auto" else f" ({strategy})"),
        f"global batch {plan.batching.total}{accumulating}",
        f"precision {plan.precision}" + (", compiled" if plan.compile else ""),
    ]
    return " | ".join(parts)
