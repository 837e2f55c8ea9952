"""Makes Lightning's Trainer, for training or for inference."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.profilers import Profiler

from taskzoo.engine import hardware, lightning_compat
from taskzoo.engine.callbacks.validation_share import ValidationShare
from taskzoo.engine.checkpoint.files import SafeCheckpointIO
from taskzoo.engine.config.components import Component
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.distributed.batchnorm import synchronise_batchnorm
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.distributed.ddp import DataParallel
from taskzoo.engine.distributed.strategies import strategy_class
from taskzoo.engine.fast import paths
from taskzoo.engine.lightning_compat import LoopController
from taskzoo.engine.preparation import Prepared
from taskzoo.engine.run import console
from taskzoo.errors import UserError

log = logging.getLogger(__name__)


def training_trainer(
    prepared: Prepared,
    cluster: Cluster,
    controller: LoopController,
    callbacks: Sequence[Callback],
    loggers: Sequence[Logger] = (),
    validate_first: bool = False,
    on_uncompiled: Callable[[], None] = lambda: None,
    run_facts: Mapping[str, Any] | None = None,
) -> Trainer:
    """Ready the task and this process for training, and return the Trainer that runs the plan.

    `on_uncompiled` is called if the plan says to compile, and `compile=auto` then has to do without.
    `run_facts` go into the description of every checkpoint.
    """
    settings = prepared.settings
    plan = prepared.plan
    task = prepared.task
    step = prepared.progress.step
    hardware.tune_for_training(cluster.accelerator, bool(settings.trainer.deterministic))
    strategy = strategy_class(settings).for_training(task, settings, plan, cluster)
    strategy.checkpoint_io = SafeCheckpointIO(run_facts or {})
    if settings.trainer.sync_batchnorm and cluster.world_size > 1:
        synchronise_batchnorm(task.model, cluster.accelerator)
        if task.adversary is not None:
            synchronise_batchnorm(task.adversary, cluster.accelerator)

    def go_on_uncompiled(cause: str) -> None:
        if "compile" in settings.given:
            asked = str(settings.compile).lower()
            raise UserError(f"compile={asked} cannot work, because {cause}. Mend that, or set compile=false.")
        level = logging.ERROR if cluster.rank else logging.WARNING  # other ranks show only errors
        log.log(level, "compile=auto: running uncompiled, because %s.", cause)
        on_uncompiled()

    paths.apply(task, settings, plan, cluster.accelerator, go_on_uncompiled)
    trainer = _trainer(
        settings,
        cluster,
        callbacks,
        loggers,
        strategy=strategy,
        default_root_dir=plan.run_dir,
        max_steps=plan.timing.max_steps,
        max_epochs=math.ceil(plan.timing.max_steps / plan.timing.steps_per_epoch),
        min_steps=settings.trainer.min_steps,
        min_epochs=settings.trainer.min_epochs,
        max_time=settings.trainer.max_time,
        accumulate_grad_batches=plan.batching.accumulate,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=-1 if validate_first and step == 0 else 0,
    )
    lightning_compat.install_loops(trainer, controller, plan.timing.steps_per_epoch, step, validate_first)
    return trainer


def inference_trainer(
    settings: Settings,
    cluster: Cluster,
    callbacks: Sequence[Callback],
    loggers: Sequence[Logger] = (),
    **arguments: Any,
) -> Trainer:
    hardware.tune_for_inference(cluster.accelerator)
    return _trainer(
        settings, cluster, callbacks, loggers, strategy=DataParallel.for_inference(cluster), **arguments
    )


def _trainer(
    settings: Settings,
    cluster: Cluster,
    callbacks: Sequence[Callback],
    loggers: Sequence[Logger],
    **arguments: Any,
) -> Trainer:
    asked = settings.trainer
    profiler = asked.profiler
    limit = int(asked.fast_dev_run) or asked.limit_val_batches or asked.overfit_batches or None
    console.silence_libraries()
    trainer = Trainer(
        accelerator=cluster.accelerator,
        devices=cluster.devices if cluster.accelerator == "cuda" else len(cluster.devices),
        num_nodes=cluster.nodes,
        callbacks=[*callbacks, *([ValidationShare(limit)] if isinstance(limit, float) else [])],
        logger=list(loggers) or False,
        log_every_n_steps=asked.log_every_n_steps,
        limit_val_batches=limit,
        deterministic=asked.deterministic,
        benchmark=asked.benchmark,
        detect_anomaly=asked.detect_anomaly,
        profiler=Component.of("trainer.profiler", profiler).build(Profiler)
        if isinstance(profiler, dict)
        else profiler,
        # Lightning would add one of its own where these are on, and refuses the user's where they are off.
        enable_checkpointing=any(isinstance(each, Checkpoint) for each in callbacks),
        enable_progress_bar=any(isinstance(each, ProgressBar) for each in callbacks),
        enable_model_summary=asked.enable_model_summary,
        use_distributed_sampler=False,
        inference_mode=False,  # a task's `infer` may need gradients
        **arguments,
    )
    lightning_compat.leave_signals_alone(trainer)
    return trainer
