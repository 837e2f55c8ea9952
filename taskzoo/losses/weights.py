"""The weights of a task's loss terms."""

from collections.abc import Mapping, Sequence

from taskzoo.errors import UserError, check_choice

LARGEST_WEIGHT = 10**8


def loss_weights(
    losses: Mapping[str, float | None] | None, terms: Sequence[str], has_extra_losses: bool = False
) -> dict[str, float]:
    """Return `task.losses` in the order of `terms`, without its nulls. None means the first term alone."""
    losses = {terms[0]: 1.0} if losses is None else losses
    for name, weight in losses.items():
        check_choice("task.losses", name, terms)
        if weight is not None and not (isinstance(weight, int | float) and 0 <= weight <= LARGEST_WEIGHT):
            raise UserError(f"task.losses.{name}={weight} must be a number from 0 up to {LARGEST_WEIGHT:,}.")
    weights = {name: float(given) for name in terms if (given := losses.get(name)) is not None}
    if not any(weights.values()) and not has_extra_losses:
        raise UserError(f"task.losses: every weight is 0. Turn one on, as in task.losses.{terms[0]}=1.")
    return weights
