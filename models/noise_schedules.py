"""The noise schedules of DDPM. The task trains with them, and importers compare published files with them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from taskzoo.errors import UserError, check_choice

#: The fewest steps of each schedule. With fewer, the linear ones' last beta, 20 / T, would reach 1.
SHORTEST = {"linear": 21, "scaled_linear": 21, "cosine": 2}
MAX_BETA = 0.999


def make_betas(
    schedule: str | Sequence[float], timesteps: int, beta_range: Sequence[float] | None = None
) -> Tensor:
    """Return the variance that each step adds, in float64. `schedule` is a name, or these variances."""
    if beta_range and schedule not in ("linear", "scaled_linear"):
        raise UserError("task.beta_range is for task.schedule=linear or scaled_linear. Set it to null.")
    if not isinstance(schedule, str):
        if not (len(schedule) == timesteps > 1 and all(0 < beta < 1 for beta in schedule)):
            raise UserError(
                f"task.schedule must be a name, or a beta between 0 and 1 for each of task.timesteps={timesteps}."
            )
        return torch.tensor(list(schedule), dtype=torch.float64)
    check_choice("task.schedule", schedule, SHORTEST)
    shortest = 2 if beta_range else SHORTEST[schedule]
    if not isinstance(timesteps, int) or timesteps < shortest:
        raise UserError(
            f"task.timesteps={timesteps} does not make a {schedule} schedule. "
            f"It takes a whole number, and the shortest valid one is {shortest}."
        )
    if schedule == "cosine":
        progress = torch.arange(timesteps + 1, dtype=torch.float64) / timesteps
        kept = torch.cos(math.pi / 2 * (progress + 0.008) / 1.008) ** 2
        return (1 - kept[1:] / kept[:-1]).clamp(max=MAX_BETA)
    ends = beta_range or (0.1 / timesteps, 20 / timesteps)
    if len(ends) != 2 or not 0 < ends[0] <= ends[1] < 1:
        raise UserError(f"task.beta_range={list(ends)} must be [first, last], rising, between 0 and 1.")
    if schedule == "scaled_linear":  # latent diffusion's, whose square roots are linear
        return torch.linspace(ends[0] ** 0.5, ends[1] ** 0.5, timesteps, dtype=torch.float64) ** 2
    return torch.linspace(ends[0], ends[1], timesteps, dtype=torch.float64)
