"""One process, and DDP."""

from typing import Any

import torch
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy

from taskzoo.core.task import AnyTask
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.distributed.portable import PortableStrategy
from taskzoo.engine.distributed.precision import GuardedPrecision
from taskzoo.engine.plan import Plan


class OneProcess(PortableStrategy, SingleDeviceStrategy):
    """`strategy=auto` on one device."""

    def __init__(self, cluster: Cluster, **arguments: Any) -> None:
        super().__init__(cluster.device, **arguments)
        # Or Lightning looks at SLURM's variables itself, and refuses a job that has `--ntasks`.
        self.cluster_environment = cluster.environment


class DataParallel(PortableStrategy, DDPStrategy):
    """`strategy=auto` and `strategy=ddp`."""

    def __init__(self, cluster: Cluster, reproducible: bool = False, **arguments: Any) -> None:
        super().__init__(
            parallel_devices=cluster.parallel_devices,
            cluster_environment=cluster.environment,
            broadcast_buffers=False,  # rank zero's are sent before each validation instead
            gradient_as_bucket_view=True,
            # This keeps DDP from regrouping its buckets after a step, which changes the order of sums.
            find_unused_parameters=reproducible and cluster.world_size > 2,
            **arguments,
        )
        self.cluster = cluster

    @classmethod
    def for_training(
        cls, task: AnyTask, settings: Settings, plan: Plan, cluster: Cluster
    ) -> PortableStrategy:
        trainer = settings.trainer
        clip_by = trainer.gradient_clip_algorithm or "norm"
        is_alone = not torch.distributed.is_initialized()
        # DDP reads each sum during the backward pass, and a run that recomputes has no memory for a second copy.
        sums_at_once = is_alone and cluster.accelerator == "cuda" and not settings.activation_checkpointing
        plugin = GuardedPrecision(
            plan.precision, cluster.accelerator, trainer.gradient_clip_val, clip_by, sums_at_once
        )
        if is_alone:
            return OneProcess(cluster, precision_plugin=plugin)
        reproducible = cluster.accelerator == "cpu" or bool(trainer.deterministic)
        return cls(cluster, reproducible, precision_plugin=plugin)

    @classmethod
    def for_inference(cls, cluster: Cluster) -> PortableStrategy:
        return cls(cluster) if torch.distributed.is_initialized() else OneProcess(cluster)
