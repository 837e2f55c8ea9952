"""The noise schedules of DDPM. The task trains with them, and importers compare published files with them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from taskzoo.errors import UserError, check_choice

#: The fewest steps of each schedule. With fewer, the linear one's last beta, 20 / T, would reach 1.
SHORTEST = {"linear": 21, "cosine": 2}


def make_betas(schedule: str, timesteps: int, beta_range: Sequence[float] | None = None) -> Tensor:
    """Return the variance that each step adds, in float64."""
    check_choice("task.schedule", schedule, SHORTEST)
    shortest = 2 if beta_range else SHORTEST[schedule]
    if not isinstance(timesteps, int) or timesteps < shortest:
        raise UserError(
            f"task.timesteps={timesteps} does not make a {schedule} schedule. "
            f"It takes a whole number, and the shortest valid one is {shortest}."
        )
    if schedule == "cosine":
        if beta_range:
            raise UserError("task.beta_range is for task.schedule=linear. Set it to null.")
        progress = torch.arange(timesteps + 1, dtype=torch.float64) / timesteps
        kept = torch.cos(math.pi / 2 * (progress + 0.008) / 1.008) ** 2
        return (1 - kept[1:] / kept[:-1]).clamp(max=0.999)
    ends = beta_range or (0.1 / timesteps, 20 / timesteps)
    if len(ends) != 2 or not 0 < ends[0] <= ends[1] < 1:
        raise UserError(f"task.beta_range={list(ends)} must be [first, last], rising, between 0 and 1.")
    return torch.linspace(ends[0], ends[1], timesteps, dtype=torch.float64)
