"""The child's side of a training trial: one fast path beside the plain one, on real batches."""

import gc
import itertools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn.modules.dropout import _DropoutNd

from taskzoo.core.task import AnyTask
from taskzoo.core.task.optional import as_in_a_run
from taskzoo.engine import blocks, hardware, preparation
from taskzoo.engine.checkpoint import files
from taskzoo.engine.configure import Invocation
from taskzoo.engine.fast import paths
from taskzoo.engine.fast.agreement import LOSS, disagreement
from taskzoo.engine.fast.passes import run_pass, steps_of_each_phase
from taskzoo.engine.fast.verdicts import Verdict, seconds_per_call
from taskzoo.engine.plan import Plan

NUDGES = 2
#: Under float16. Without it small gradients vanish, and with the usual 65,536 the first steps overflow.
LOSS_SCALE = 256.0
TIMED_ROUNDS = 3


def measure(
    invocation: Invocation, plan: Plan, path: paths.FastPath, batches: Sequence[Any], device: torch.device
) -> Verdict:
    """Return the verdict on adding `path` to the plan. The two `batches` differ."""
    if device.type == "cuda":
        hardware.select_gpu(device)
    if path.key == "compile" and (cause := blocks.compiling_obstacle(device.type)):
        return Verdict(failure=f"cannot work, because {cause}")
    deterministic = invocation.settings.trainer.deterministic
    hardware.tune_for_training(device.type, bool(deterministic))
    if deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # as Lightning sets it
    torch.use_deterministic_algorithms(bool(deterministic), warn_only=deterministic == "warn")
    faster = path.added_to(plan)

    def bench() -> Bench:
        gc.collect()  # the last one's memory
        return Bench(invocation, plan, batches, device)

    with invocation.hydra_runtime():
        if fault := bench().disagreement(faster):
            return Verdict(disagreement=fault)
        return Verdict(gain=bench().seconds(plan) / bench().seconds(faster))


class Bench:
    """A task as the run would build it. It serves one measurement, which spoils its weights."""

    def __init__(
        self, invocation: Invocation, plan: Plan, batches: Sequence[Any], device: torch.device
    ) -> None:
        self.settings = invocation.settings
        self.plan = plan
        checkpoint = files.read_checkpoint(plan.checkpoint) if plan.checkpoint else None
        self.task = task = preparation.ready_task(invocation, plan, checkpoint).to(device).train()
        self.batches = [as_in_a_run(task, task.transfer_batch_to_device(each, device, 0)) for each in batches]
        self.scaler = GradScaler(device.type, LOSS_SCALE) if plan.precision == "16" else None
        if task.adversary is not None:
            task.adversary.begin_step()

    def disagreement(self, faster: Plan) -> str | None:
        """Compare the paths of `faster` with the plain one, in each phase."""
        task = self.task
        _make_revealing(task)
        blocks.wrap_blocks(task.model, False, self.settings.activation_checkpointing)
        state = {name: each.to("cpu", copy=True) for name, each in task.state_dict().items()}

        def results(batch: Any, step: int, nudge: int = 0) -> dict[str, Tensor]:
            task.load_state_dict(state)
            if nudge:
                _nudge(task, _rounding(self.plan.precision, task.device), nudge)
            loss = run_pass(task, batch, self.plan.precision, step, self.scaler)
            gradients = {name: each.grad for name, each in task.named_parameters() if each.grad is not None}
            return {name: each.to("cpu", copy=True) for name, each in (gradients | {LOSS: loss}).items()}

        first, second = self.batches
        steps = steps_of_each_phase(task, self.plan)
        plain = {step: [results(second, step, nudge) for nudge in range(1 + NUDGES)] for step in steps}
        paths.apply(task, self.settings, faster, task.device.type, scaler=self.scaler)
        for step, (exact, *nudged) in plain.items():
            # A path must not hold on to the first inputs or weights that it meets.
            results(first, step, nudge=1)
            if fault := disagreement(results(second, step), exact, nudged):
                return fault
        return None

    def seconds(self, plan: Plan) -> float:
        """Time a pass on the paths of `plan`."""
        paths.apply(self.task, self.settings, plan, self.task.device.type, scaler=self.scaler)
        batches = itertools.cycle(self.batches)

        def one_pass() -> None:
            run_pass(self.task, next(batches), self.plan.precision, 1, self.scaler)

        return seconds_per_call(one_pass, self.task.device, TIMED_ROUNDS)


def _make_revealing(task: AnyTask) -> None:
    """Dropout's masks depend on the memory layout, and a layer that starts at zero hides all gradients before it."""
    generator = torch.Generator().manual_seed(0)
    for module in task.modules():
        if isinstance(module, _DropoutNd):
            module.p = 0.0
    with torch.no_grad():
        for each in task.parameters():
            if each.requires_grad and not each.any():
                each.copy_(0.01 * torch.randn(each.shape, generator=generator))


def _rounding(precision: str, device: torch.device) -> float:
    if precision == "32":  # TF32 has float16's mantissa
        return torch.finfo(torch.float16).eps if device.type == "cuda" else 8 * torch.finfo(torch.float32).eps
    return torch.finfo(hardware.DTYPES[precision]).eps


@torch.no_grad()
def _nudge(task: AnyTask, rounding: float, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    for each in task.parameters():
        each.mul_((1 + rounding * (torch.rand(each.shape, generator=generator) - 0.5)).to(each.device))
