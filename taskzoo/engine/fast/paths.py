"""The fast paths of training: what stands in the way of each, and how a task is put on them."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torch.amp import GradScaler

from taskzoo.core.protocols import HasKernels, offers
from taskzoo.core.task import AnyTask
from taskzoo.engine import blocks
from taskzoo.engine.config.settings import Compiling, Settings
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.distributed.strategies import strategy_class
from taskzoo.engine.fast import recording
from taskzoo.engine.plan import Plan
from taskzoo.engine.preparation import Prepared
from taskzoo.errors import UserError

log = logging.getLogger(__name__)


class FastPath(NamedTuple):
    """A value of a key that the settings and the plan share."""

    name: str
    key: str
    value: Compiling

    def added_to(self, plan: Plan) -> Plan:
        return replace(plan, **{self.key: self.value})  # type: ignore[arg-type]

    def is_in(self, plan: Plan) -> bool:
        return bool(getattr(plan, self.key) == self.value)


KERNELS = FastPath("fused kernels", "kernels", True)
COMPILED = FastPath("compiled blocks", "compile", True)
GRAPHS = FastPath("CUDA graphs", "compile", "graphs")  # of compiled blocks
#: In the order in which they are tried, each on top of those that were kept.
PATHS = (KERNELS, COMPILED, GRAPHS)


def obstacle(path: FastPath, prepared: Prepared, cluster: Cluster) -> str | None:
    """Say why the run cannot take this path, in words that follow "cannot work"."""
    settings = prepared.settings
    model = prepared.task.model
    if strategy_class(settings).shards_weights(settings):
        return "with strategy.stage=3"
    if path is GRAPHS:
        return recording.obstacle(prepared.task, settings, cluster.world_size)
    if path is KERNELS:
        if cluster.accelerator != "cuda":
            return "without an NVIDIA GPU"
        if not (offers(model, HasKernels) and model.use_kernels(False)):
            return f"with this {type(model).__name__}, which has none"
    return None


def checked(prepared: Prepared, cluster: Cluster) -> Prepared:
    """Refuse a path that was asked for and cannot work. A resumed run steps down from one that it had."""
    plan = prepared.plan
    for path in reversed(PATHS):
        if not path.is_in(plan):
            continue
        cause = obstacle(path, prepared, cluster)
        if not cause and path.key == "compile" and (why := blocks.compiling_obstacle(cluster.accelerator)):
            cause = f"here, because {why}"
        if not cause:
            continue
        refusal = f"{path.key}={str(path.value).lower()} cannot work {cause}."
        if prepared.checkpoint is None or path.key in prepared.settings.given:
            raise UserError(f"{refusal} Set {path.key}=auto or {path.key}=false.")
        log.warning("%s The run goes on without its %s, so results differ by rounding.", refusal, path.name)
        plan = COMPILED.added_to(plan) if path is GRAPHS else path._replace(value=False).added_to(plan)
    return replace(prepared, plan=plan)


def apply(
    task: AnyTask,
    settings: Settings,
    plan: Plan,
    accelerator: str,
    on_uncompiled: Callable[[str], None] | None = None,
    scaler: GradScaler | None = None,
) -> None:
    """Put the task on the plan's paths. The last two arguments are for `wrap_blocks` and `record_steps`."""
    if plan.kernels and offers(task.model, HasKernels):
        task.model.use_kernels(True)
    checkpointing = settings.activation_checkpointing
    frozen = task.network_set.frozen
    blocks.wrap_blocks(task.model, bool(plan.compile), checkpointing, on_uncompiled, accelerator, frozen)
    if plan.compile == "graphs":
        recording.record_steps(task, scaler)
