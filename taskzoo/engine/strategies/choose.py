"""Makes Lightning's Trainer for a strategy, or refuses a combination that cannot work."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from taskzoo.engine import console, hardware
from taskzoo.engine.blocks import wrap_blocks
from taskzoo.engine.checkpoints import SafeCheckpointIO
from taskzoo.engine.cluster import Cluster
from taskzoo.engine.config.checks import PASSED_TO_LIGHTNING
from taskzoo.engine.config.classes import class_of
from taskzoo.engine.config.nested import Config
from taskzoo.engine.plan import Batching
from taskzoo.engine.strategies.batchnorm import synchronise_batchnorm
from taskzoo.engine.strategies.deepspeed import OneFileDeepSpeed, import_deepspeed
from taskzoo.engine.strategies.precision import GuardedPrecision
from taskzoo.engine.strategies.sharded import ShardedDDP, sharded
from taskzoo.errors import UserError, check_choice


def check_strategy(config: Config, cluster: Cluster) -> None:
    strategy = config["strategy"]
    check_choice("strategy.name", strategy["name"], ("auto", "ddp", "ddp_sharded", "deepspeed"))
    if strategy["name"] != "deepspeed":
        return
    check_choice("strategy.stage", strategy["stage"], (1, 2, 3))
    if config["precision"] == "16":
        raise UserError(
            "precision=16 cannot work with strategy=deepspeed, which clips the gradients before it unscales "
            "them. Use precision=bf16, or strategy=ddp_sharded."
        )
    if getattr(class_of("optimizer", config["optimizer"]), "needs_shapes", False):
        raise UserError(
            f"optimizer={config['optimizer']['name']} cannot work with strategy=deepspeed, which flattens "
            "the weights. Use strategy=ddp_sharded."
        )
    if cluster.accelerator == "cuda" and cluster.devices != list(range(len(cluster.devices))):
        raise UserError(
            "strategy=deepspeed cannot pick GPUs by trainer.devices. Set CUDA_VISIBLE_DEVICES instead."
        )
    import_deepspeed(cluster.accelerator)


def _data_parallel(
    cluster: Cluster, reproducible: bool = False, shard: bool = False, **arguments: Any
) -> Strategy:
    if not torch.distributed.is_initialized():
        return SingleDeviceStrategy(cluster.device, **arguments)
    kind: Any = partial(ShardedDDP, cluster) if shard else DDPStrategy
    strategy: Strategy = kind(
        parallel_devices=cluster.parallel_devices,
        cluster_environment=cluster.environment,
        broadcast_buffers=False,  # rank zero's are sent before each validation instead
        gradient_as_bucket_view=True,
        # This keeps DDP from regrouping its buckets after a step, which changes the order of sums.
        find_unused_parameters=reproducible and cluster.world_size > 2,
        **arguments,
    )
    return strategy


def _training_strategy(config: Config, cluster: Cluster, task: Any, batch_size: int) -> Strategy:
    name, precision, trainer = config["strategy"]["name"], config["precision"], config["trainer"]
    clip = trainer["gradient_clip_val"]
    strategy: Strategy
    if name == "deepspeed":
        strategy = OneFileDeepSpeed(
            cluster, config["strategy"]["stage"], precision, clip, batch_size, task.model
        )
    else:
        reproducible = cluster.accelerator == "cpu" or bool(trainer["deterministic"])
        plugin = GuardedPrecision(precision, cluster.accelerator, clip)
        strategy = _data_parallel(cluster, reproducible, name == "ddp_sharded", precision_plugin=plugin)
    if name == "ddp_sharded":
        task.optimize_with(sharded(task.make_optimizer), task.schedule)
    if trainer["sync_batchnorm"] and cluster.world_size > 1:
        synchronise_batchnorm(task.model, cluster.accelerator)
    return strategy


def training_trainer(
    config: Config,
    cluster: Cluster,
    task: Any,
    batching: Batching,
    callbacks: Sequence[Callback],
    steps: int,
    validate_first: bool = False,
) -> Trainer:
    """Ready `task` and this process for training, and return the Trainer that runs `steps` as one long epoch."""
    hardware.tune_for_training(cluster.accelerator, config["trainer"]["deterministic"])
    strategy = _training_strategy(config, cluster, task, batching.per_device)
    strategy.checkpoint_io = SafeCheckpointIO()
    wrap_blocks(task.model, config["compile"], config["activation_checkpointing"])
    return make_trainer(
        config,
        cluster,
        callbacks,
        strategy,
        max_steps=steps,
        max_epochs=-1,
        accumulate_grad_batches=batching.accumulate,
        check_val_every_n_epoch=None,
        val_check_interval=1,  # the supervisor moves it
        num_sanity_val_steps=-1 if validate_first else 0,
    )


def make_trainer(
    config: Config,
    cluster: Cluster,
    callbacks: Sequence[Callback],
    strategy: Strategy | None = None,
    **arguments: Any,
) -> Trainer:
    """Without `strategy`, the Trainer is for scoring or predicting."""
    settings = config["trainer"]
    console.silence_libraries()
    if strategy is None:
        hardware.tune_for_inference(cluster.accelerator)
    trainer = Trainer(
        accelerator=cluster.accelerator,
        devices=cluster.devices if cluster.accelerator == "cuda" else len(cluster.devices),
        num_nodes=cluster.nodes,
        strategy=strategy or _data_parallel(cluster),
        callbacks=list(callbacks),
        limit_val_batches=int(settings["fast_dev_run"]) or settings["limit_val_batches"],
        deterministic=settings["deterministic"],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        inference_mode=False,  # a task's `infer` may need gradients
        **{key: settings[key] for key in PASSED_TO_LIGHTNING if key in settings},
        **arguments,
    )
    # Lightning's handling of signals saves nothing, can hang, and makes the host wait for the GPU each step.
    for owner, method in (
        (trainer._signal_connector, "register_signal_handlers"),
        (trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor"),
    ):
        setattr(owner, method, lambda: None)
    return trainer
