"""Improves an encoder's codes by gradient descent on the codes themselves."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor


def refine_codes(codes: Tensor, losses_of: Callable[[Tensor], Tensor], steps: int, rate: float) -> Tensor:
    """Take `steps` of Adam on `losses_of`, one loss for each image, and return each image's best codes."""
    best = codes.detach().clone()
    lowest = best.new_full((len(best),), torch.inf)
    trial = best.clone().requires_grad_()
    optimizer = torch.optim.Adam([trial], rate)
    # Nothing scales the loss here, so in float16 much of its gradient would round to zero.
    is_float16 = torch.get_autocast_dtype(codes.device.type) == torch.float16
    with torch.autocast(codes.device.type, enabled=False) if is_float16 else nullcontext():
        for step in range(steps + 1):
            losses = losses_of(trial)
            improved = losses.detach() < lowest
            best = torch.where(improved[:, None, None], trial.detach(), best)
            lowest = torch.where(improved, losses.detach(), lowest)
            if step < steps:
                (trial.grad,) = torch.autograd.grad(losses.sum(), trial)
                optimizer.step()
    return best
