"""Sums gradients, clips them, and applies them unless they are not finite."""

from collections.abc import Generator, Iterable
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def summed_at_once(parameters: Iterable[Tensor]) -> Generator[None, None, None]:
    """Add a backward pass to the earlier gradients in one launch, where autograd takes one for each parameter."""
    earlier = {each: each.grad for each in parameters if each.grad is not None}
    for parameter in earlier:
        parameter.grad = None
    yield
    new = {each: each.grad for each in earlier if each.grad is not None}
    if new:
        torch._foreach_add_([earlier[each] for each in new], list(new.values()))
    for parameter, total in earlier.items():
        parameter.grad = total


def clip_gradients(
    optimizer: Any, clip: float | None, clip_by: str = "norm", discriminator: Iterable[Tensor] = ()
) -> Tensor:
    """Return the norm before clipping.

    The parameters of a `discriminator` are clipped by themselves. They count in the norm only to make it NaN.
    """
    apart = dict.fromkeys(each for each in discriminator if each.grad is not None)
    parameters = [
        each for group in optimizer.param_groups for each in group["params"] if each.grad is not None
    ]
    norm = _clip([each for each in parameters if each not in apart], clip, clip_by)
    return norm + 0 * _clip(list(apart), clip, clip_by) if apart else norm


def _clip(parameters: list[Any], clip: float | None, clip_by: str) -> Tensor:
    norm = torch.nn.utils.get_total_norm([_in_memory_order(each.grad) for each in parameters])
    if clip and clip_by == "value":
        torch.nn.utils.clip_grad_value_(parameters, clip)
    elif clip:
        torch.nn.utils.clip_grads_with_norm_(parameters, clip, norm)
    return norm


def _in_memory_order(tensor: Tensor) -> Tensor:
    """The norm of a channels-last tensor is several times slower otherwise."""
    is_channels_last = tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    return tensor.permute(0, 2, 3, 1) if is_channels_last else tensor


def step_if_finite(optimizer: Any, norm: Tensor) -> None:
    """Update the weights, unless the gradients' `norm` is not finite."""
    local = getattr(optimizer, "optim", optimizer)  # a sharded optimizer wraps this rank's own
    # A fused kernel skips on the device, which saves a host sync. But fused SGD would keep uninitialised
    # momentum after a skipped first step.
    if getattr(local, "_step_supports_amp_scaling", False) and not isinstance(local, torch.optim.SGD):
        local.found_inf = (~norm.isfinite()).float()
        optimizer.step()
    elif norm.isfinite():
        optimizer.step()
