"""Improves an encoder's codes by gradient descent on the codes themselves."""

from collections.abc import Callable

import torch
from torch import Tensor


def refine_codes(codes: Tensor, losses_of: Callable[[Tensor], Tensor], steps: int, rate: float) -> Tensor:
    """Take `steps` of Adam on `losses_of`, one loss for each image, and return each image's best codes."""
    best = codes.detach().clone()
    lowest = best.new_full((len(best),), torch.inf)
    trial = best.clone().requires_grad_()
    optimizer = torch.optim.Adam([trial], rate)
    for step in range(steps + 1):
        losses = losses_of(trial)
        improved = losses.detach() < lowest
        best = torch.where(improved[:, None, None], trial.detach(), best)
        lowest = torch.where(improved, losses.detach(), lowest)
        if step < steps:
            (trial.grad,) = torch.autograd.grad(losses.sum(), trial)
            optimizer.step()
    return best
