"""Sets an optimizer's learning rates by one of our schedules."""

from typing import Any

from torch.optim import Optimizer

from taskzoo.core.schedules import Schedule


class ScheduledRates:
    """Applies a `Schedule`. A change that a callback makes to a rate is kept, as a factor on later rates."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.step: int | None = None  # the step whose rates the optimizer has
        self.factors: dict[str, float] = {}  # by group, what others have multiplied its rate by
        self._optimizer: Optimizer | None = None
        self._base: dict[str, float] = {}
        self._scheduled: dict[str, float] = {}  # the rates last set, before those factors

    def attach(self, optimizer: Optimizer) -> None:
        """Take the optimizer's present rates as those that the schedule multiplies."""
        self._optimizer = optimizer
        self._base = {name: group["lr"] for name, group in self._groups().items()}
        self._scheduled = {}

    def _groups(self) -> dict[str, dict[str, Any]]:
        groups = self._optimizer.param_groups if self._optimizer else []
        return {group.get("name", str(index)): group for index, group in enumerate(groups)}

    def resume_at(self, step: int) -> None:
        """Note that the optimizer's rates come from a checkpoint, and so are no change by a callback."""
        self.step = step
        self._scheduled = {}

    def outside_factors(self) -> dict[str, float]:
        """Take note of rates that were changed since they were last set, and return all such factors."""
        for name, group in self._groups().items():
            scheduled = self._scheduled.get(name)
            if scheduled and group["lr"] != scheduled * self.factors.get(name, 1.0):
                self.factors[name] = group["lr"] / scheduled
        return dict(self.factors)

    def set_for(self, step: int) -> None:
        factors = self.outside_factors()
        momentum = self.schedule.momentum(step)
        for name, group in self._groups().items():
            self._scheduled[name] = self._base.setdefault(name, group["lr"]) * self.schedule.factor(step)
            group["lr"] = self._scheduled[name] * factors.get(name, 1.0)
            if momentum is not None and "betas" in group:
                group["betas"] = (momentum, group["betas"][1])
            elif momentum is not None and "momentum" in group:
                group["momentum"] = momentum
        self.step = step
