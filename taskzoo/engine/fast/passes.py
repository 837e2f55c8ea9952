"""A micro-batch's forward and backward passes outside a Trainer."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from taskzoo.core.task import AnyTask
from taskzoo.engine.hardware import DTYPES
from taskzoo.engine.plan import Plan


def steps_of_each_phase(task: AnyTask, plan: Plan) -> list[int]:
    """Return a step for each phase that the run begins or ends in."""
    steps: dict[Hashable, int] = {}
    for step in (0, 1, max(1, plan.timing.max_steps - 1)):
        task.stepper.set_phase(step)
        steps.setdefault(task.stepper.phase, step)
    return list(steps.values())


def run_pass(
    task: AnyTask, batch: Any, precision: str, step: int, scaler: GradScaler | None = None
) -> Tensor:
    """Return the loss as that step would compute it, and leave its gradients in the parameters."""
    task.zero_grad()
    torch.manual_seed(step)
    task.stepper.set_phase(step)
    with torch.autocast(task.device.type, DTYPES[precision], enabled=precision != "32"):
        loss = task.step_loss(batch)
    torch.autograd.backward(scaler.scale(loss) if scaler else loss)
    return loss.detach()
