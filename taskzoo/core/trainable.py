"""The terms of a loss: a user's own, and their sum."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class ExtraLoss(NamedTuple):
    """A loss of the user's own, called with the prediction and the target."""

    function: Callable[[Tensor, Tensor], Tensor]
    weight: float = 1.0


def total_loss(terms: Mapping[str, Tensor]) -> Tensor:
    return torch.stack([term.float() for term in terms.values()]).sum()
