"""An exponential moving average of a network's weights."""

import torch
from torch import Tensor, nn


def local_part(tensor: Tensor) -> Tensor:
    """Return the values that this rank holds. Under ZeRO stage 3 they hang beside an empty parameter."""
    return getattr(tensor, "ds_tensor", tensor)


@torch.no_grad()
def update_average(average: nn.Module, network: nn.Module, decay: float) -> None:
    """Move `average` towards `network`, BatchNorm statistics included."""
    old = [local_part(parameter) for parameter in average.parameters()]
    new = [local_part(parameter) for parameter in network.parameters()]
    for kept, live in zip(average.buffers(), network.buffers(), strict=True):
        if kept.is_floating_point():
            old.append(kept)
            new.append(live)
        else:
            kept.copy_(live)
    torch._foreach_lerp_(old, new, 1 - decay)
