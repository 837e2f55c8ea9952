"""Learning-rate schedules as functions of the step, so resuming and extending a run need no replay."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from taskzoo.errors import UserError, check_at_least, check_choice

#: A whole number of steps, or epochs as in "3ep". A float counts epochs too, as it does in Lightning.
Length = int | float | str


def to_steps(key: str, length: Length, steps_per_epoch: int) -> int:
    """Return the value `length` of the config key `key` in optimizer steps."""
    if isinstance(length, int) and length >= 0:
        return length
    if isinstance(length, float) and length > 1 and length.is_integer():  # 1e4
        return int(length)
    if isinstance(length, float) and 0 <= length <= 1:
        return math.ceil(length * steps_per_epoch)
    if isinstance(length, str) and (match := re.fullmatch(r"(\d+\.?\d*) ?ep(ochs?)?", length)):
        return math.ceil(float(match[1]) * steps_per_epoch)
    raise UserError(f"{key}={length} is not a length. Give steps (500) or epochs (3ep, 0.5ep).")


def _blend(start: float, end: float, progress: float, shape: str) -> float:
    if shape == "cosine":
        progress = (1 - math.cos(math.pi * progress)) / 2
    elif shape == "constant":
        progress = 0.0
    return start + (end - start) * progress


class Schedule:
    """A constant rate after an optional warm-up. Subclasses' clocks start when the warm-up ends.

    A schedule's lengths may also be shares of the run, as in "5%".
    """

    def __init__(self, warmup: Length = 0, warmup_shape: str = "linear", warmup_start: float = 0.01) -> None:
        check_choice("scheduler.warmup_shape", warmup_shape, ("linear", "cosine", "constant"))
        self.warmup = warmup
        self.warmup_shape = warmup_shape
        self.warmup_start = warmup_start
        self.warmup_steps = 0
        self.main_steps = 1
        self.steps_per_epoch = 1

    def bind(self, total_steps: int, steps_per_epoch: int) -> None:
        """Fix the run's length, and check every length against it."""
        self.steps_per_epoch = steps_per_epoch
        self.warmup_steps = self._steps("warmup", self.warmup, total_steps)
        # Where the run ends within its warm-up, only the main schedule's first value matters.
        remaining = total_steps - self.warmup_steps
        self.main_steps = remaining if remaining > 0 else max(1, self.warmup_steps)
        self._factor(0)

    def factor(self, step: int) -> float:
        """The multiple of `optimizer.lr` for the step with this zero-based index."""
        if step < self.warmup_steps:
            end = self._factor(0)
            return _blend(self.warmup_start * end, end, step / self.warmup_steps, self.warmup_shape)
        return self._factor(step - self.warmup_steps)

    def momentum(self, step: int) -> float | None:
        """The momentum (Adam's beta1) for this step, where the schedule moves it."""
        return None

    def observe(self, metrics: Mapping[str, float], step: int) -> None:
        """Take note of a validation."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self.state_dict().keys() & state.keys():
            setattr(self, name, state[name])

    def _factor(self, step: int) -> float:
        return 1.0

    def _steps(self, key: str, length: Length, whole: int) -> int:
        if isinstance(length, str) and re.fullmatch(r"\d+\.?\d*%", length):
            return math.ceil(float(length[:-1]) * whole / 100)
        return to_steps(f"scheduler.{key}", length, self.steps_per_epoch)


class StepDecay(Schedule):
    """Multiplies the rate by `gamma` after each `every`."""

    def __init__(self, every: Length = "10ep", gamma: float = 0.1, **warmup: Any) -> None:
        super().__init__(**warmup)
        self.every = every
        self.gamma = gamma

    def _factor(self, step: int) -> float:
        period = self._steps("every", self.every, self.main_steps)
        check_at_least("scheduler.every", period)
        return self.gamma ** (step // period)


class MultiStepDecay(Schedule):
    """Multiplies the rate by `gamma` at each milestone."""

    def __init__(self, milestones: Sequence[Length] = (), gamma: float = 0.1, **warmup: Any) -> None:
        super().__init__(**warmup)
        self.milestones = milestones
        self.gamma = gamma

    def _factor(self, step: int) -> float:
        passed = [step >= self._steps("milestones", each, self.main_steps) for each in self.milestones]
        return self.gamma ** sum(passed)


class Cosine(Schedule):
    """Half a cosine, down to `final_factor` times the rate."""

    def __init__(self, final_factor: float = 0.0, **warmup: Any) -> None:
        super().__init__(**warmup)
        self.final_factor = final_factor

    def _factor(self, step: int) -> float:
        return _blend(1.0, self.final_factor, min(1.0, step / self.main_steps), "cosine")


class OneCycle(Schedule):
    """torch's OneCycleLR, with `optimizer.lr` as the peak."""

    def __init__(
        self,
        pct_start: float = 0.3,
        shape: str = "cosine",
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        cycle_momentum: bool = True,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
        **warmup: Any,
    ) -> None:
        super().__init__(**warmup)
        check_choice("scheduler.shape", shape, ("cosine", "linear"))
        if not 0 <= pct_start <= 1:
            raise UserError(f"scheduler.pct_start={pct_start} is a share of the run, between 0 and 1.")
        self.pct_start = pct_start
        self.shape = shape
        self.cycle_momentum = cycle_momentum
        self.factors = (1 / div_factor, 1.0, 1 / div_factor / final_div_factor)
        self.momenta = (max_momentum, base_momentum, max_momentum)

    def _factor(self, step: int) -> float:
        return self._along(self.factors, step)

    def momentum(self, step: int) -> float | None:
        return self._along(self.momenta, max(0, step - self.warmup_steps)) if self.cycle_momentum else None

    def _along(self, values: tuple[float, float, float], step: int) -> float:
        peak = self.pct_start * self.main_steps - 1
        last = self.main_steps - 1
        if step <= peak:
            return _blend(values[0], values[1], step / peak if peak else 0.0, self.shape)
        return _blend(values[1], values[2], min(1.0, (step - peak) / max(last - peak, 1e-9)), self.shape)


class Plateau(Schedule):
    """Multiplies the rate by `gamma` when `monitor` has not improved for over `patience` validations."""

    def __init__(
        self,
        monitor: str = "loss",
        mode: str = "min",
        gamma: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        cooldown: int = 0,
        min_factor: float = 0.0,
        **warmup: Any,
    ) -> None:
        super().__init__(**warmup)
        check_choice("scheduler.mode", mode, ("min", "max"))
        self.monitor = monitor.removeprefix("val/")
        self.sign = 1 if mode == "min" else -1
        self.gamma = gamma
        self.patience = patience
        self.threshold = threshold
        self.cooldown = cooldown
        self.min_factor = min_factor
        self.current = 1.0
        self.stale = 0
        self.cooling = 0
        self.best: float | None = None

    def _factor(self, step: int) -> float:
        return self.current

    def observe(self, metrics: Mapping[str, float], step: int) -> None:
        check_choice("scheduler.monitor", self.monitor, metrics)
        if step <= self.warmup_steps:
            return
        value = self.sign * metrics[self.monitor]
        if math.isfinite(value) and (
            self.best is None or value < self.best - self.threshold * abs(self.best)
        ):
            self.best = value
            self.stale = 0
        else:
            self.stale += 1
        if self.cooling:
            self.cooling = self.cooling - 1
            self.stale = 0
        if self.stale > self.patience:
            self.current = max(self.current * self.gamma, self.min_factor)
            self.cooling = self.cooldown
            self.stale = 0

    def state_dict(self) -> dict[str, Any]:
        return {"current": self.current, "best": self.best, "stale": self.stale, "cooling": self.cooling}
