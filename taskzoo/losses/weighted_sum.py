"""`task.losses`: a weighted sum of named terms."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from taskzoo.errors import UserError, check_choice

LARGEST_WEIGHT = 10**8


class WeightedSum:
    """Checks the weights of a task's terms, and applies them. The step adds up the result.

    Args:
        losses: `task.losses`. None means the first term alone.
        terms: the names that the task offers, in the order in which they are added.
        has_extra_losses: whether the user has added terms, so that all of these may be off.
    """

    def __init__(
        self, losses: Mapping[str, float | None] | None, terms: Sequence[str], has_extra_losses: bool
    ) -> None:
        losses = {terms[0]: 1.0} if losses is None else losses
        for name, weight in losses.items():
            check_choice("task.losses", name, terms)
            if weight is not None and not (isinstance(weight, int | float) and 0 <= weight <= LARGEST_WEIGHT):
                raise UserError(
                    f"task.losses.{name}={weight} must be a number from 0 up to {LARGEST_WEIGHT:,}."
                )
        self.weights = {name: float(weight) for name in terms if (weight := losses.get(name))}
        #: The terms whose weight is 0 rather than null, which a task may log.
        self.unweighted = [name for name in terms if losses.get(name) == 0]
        if not (self.weights or has_extra_losses):
            raise UserError(f"task.losses: every weight is 0. Turn one on, as in task.losses.{terms[0]}=1.")

    def __call__(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return those of `values` that have a weight, multiplied by it."""
        return {name: weight * values[name] for name, weight in self.weights.items() if name in values}
