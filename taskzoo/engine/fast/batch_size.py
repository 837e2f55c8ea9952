"""`data.batch_size=auto`: the most samples that fit a device. The global batch stays as it is."""

import copy
import logging
import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import psutil
import torch
from torch import Tensor

from taskzoo.core.task import AnyTask
from taskzoo.core.task.optional import as_in_a_run
from taskzoo.engine.blocks import wrap_blocks
from taskzoo.engine.config.request import Request
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.fast.passes import run_pass, steps_of_each_phase
from taskzoo.engine.plan import Plan
from taskzoo.engine.preparation import Prepared
from taskzoo.engine.run.failures import in_short
from taskzoo.errors import UserError

log = logging.getLogger(__name__)

#: Times a pass's peak, for validation, cuDNN's workspaces, NCCL and fragmentation.
GPU_HEADROOM = 1.25
#: Times what a pass keeps for its backward pass. A CPU that runs out is killed, so this is only estimated.
CPU_HEADROOM = 4
#: Copies of the trained weights that a pass alone lacks: Adam's two moments, DDP's buckets and a recording's gradients.
FURTHER_COPIES = 5
LESS_MEMORY = "Set activation_checkpointing=true, or use smaller crops or a smaller model."


def fitted(prepared: Prepared, cluster: Cluster, request: Request) -> Prepared:
    """Return the run with `data.batch_size=auto` decided."""
    is_new = not (prepared.plan.run_dir / "config.yaml").is_file()
    if not is_auto(prepared.settings, request, cluster.accelerator, is_new):
        return prepared
    plan = _fitted_plan(prepared, cluster)
    prepared.data.batch_size = plan.batching.per_device
    return replace(prepared, plan=plan)


def is_auto(settings: Settings, request: Request, accelerator: str, is_new: bool) -> bool:
    """On a GPU, a full recipe's own `data.batch_size` gives way, unless that is what makes its global batch."""
    is_recipes = settings.preset == "full" and "data.batch_size" not in settings.given
    by_default = is_recipes and accelerator == "cuda" and settings.batch.global_batch_size is not None
    is_typed = request.values.get("data.batch_size") == "auto"
    return settings.batch.batch_size == "auto" or (is_new and (by_default or is_typed))


def _fitted_plan(prepared: Prepared, cluster: Cluster) -> Plan:
    """Return the plan with the largest micro-batch that divides this device's share and fits it."""
    plan = prepared.plan
    total = plan.batching.total
    share = total // (cluster.world_size * prepared.settings.trainer.accumulate_grad_batches)
    sizes = plan.batching.sizes(share)
    try:
        size = _largest_that_fits(prepared, cluster, sizes)
    except UserError:
        raise
    except Exception as error:  # such as a user's `loss` that needs its Trainer
        size = plan.batching.per_device
        log.warning("data.batch_size=auto takes %d, since a trial pass failed (%s).", size, in_short(error))
    finally:
        torch.cuda.empty_cache()
    batching = replace(plan.batching, per_device=size, accumulate=total // (cluster.world_size * size))
    return replace(plan, batching=batching, is_batch_fitted=True)


def _largest_that_fits(prepared: Prepared, cluster: Cluster, sizes: list[int]) -> int:
    if len(sizes) == 1:
        return sizes[0]
    # A copy, since a pass moves BatchNorm's statistics and whatever else a task keeps.
    task = copy.deepcopy(prepared.task.cpu()).to(cluster.device).train()
    wrap_blocks(task.model, False, prepared.settings.activation_checkpointing)
    further = FURTHER_COPIES * sum(each.nbytes for each in task.parameters() if each.requires_grad)

    def run_passes(size: int) -> None:
        batch = prepared.data.training_batch(cluster.device, size)
        for step in steps_of_each_phase(task, prepared.plan):
            run_pass(task, as_in_a_run(task, batch), prepared.plan.precision, step)

    with torch.random.fork_rng(devices=[]):
        if cluster.accelerator == "cuda":
            fitting = (size for size in sizes if _fits_gpu(task, partial(run_passes, size), further))
        else:
            two = _bytes_kept(partial(run_passes, 2)) / len(steps_of_each_phase(task, prepared.plan))
            room = psutil.virtual_memory().available / cluster.per_node - further
            fitting = (size for size in sizes if CPU_HEADROOM * size * two / 2 <= room)
        return next(fitting, sizes[-1])  # without the headroom, the smallest may fit still


def _fits_gpu(task: AnyTask, run_passes: Callable[[], None], further: int) -> bool:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        run_passes()
        weights = sum(each.nbytes for each in task.state_dict().values())
        wanted = int(GPU_HEADROOM * max(0, torch.cuda.max_memory_allocated() - weights)) + further
        task.zero_grad()
        torch.cuda.empty_cache()
        # Taking the memory shows what other processes and a memory fraction leave, which no count would.
        torch.empty(wanted, dtype=torch.uint8, device=task.device)
    except torch.OutOfMemoryError:
        return False
    return True


def _bytes_kept(run_passes: Callable[[], None]) -> int:
    sizes = []

    def count(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            sizes.append(tensor.nbytes)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        run_passes()
    return sum(sizes)


def out_of_memory(plan: Plan, was_training: bool) -> UserError:
    """Say what to type after a run has met the end of its memory."""
    size = plan.batching.per_device
    resume = f"resume={shlex.quote(str(plan.run_dir))}"
    if not was_training:
        return UserError(
            f"Out of memory in validation. Continue with {resume} and a lower data.val_batch_size or task.tile."
        )
    if size == plan.batching.group:
        return UserError(
            f"Out of memory, with one {'group' if size > 1 else 'sample'} at a time. {LESS_MEMORY}"
        )
    smaller = plan.batching.sizes(size)[1]
    return UserError(
        f"Out of memory, with {size} samples at a time. Continue with: {resume} data.batch_size={smaller}\n"
        f"The global batch stays {plan.batching.total}. activation_checkpointing=true saves memory too."
    )
