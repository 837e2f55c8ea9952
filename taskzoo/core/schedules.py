"""Learning-rate schedules as functions of the step, so resuming and extending a run need no replay."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from taskzoo.core.bounds import (
    MAX_RATE_FACTOR,
    MAX_STEPS,
    BelowOne,
    FloatOrInfinity,
    Fraction,
    RateFactor,
    bounded,
)
from taskzoo.errors import UserError, check_at_least, check_choice

#: A whole number of steps, or epochs as in "3ep". A float counts epochs too, as it does in Lightning.
Length = int | float | str
Gamma = Annotated[float, Field(gt=0, le=MAX_RATE_FACTOR)]
Divisor = Annotated[FloatOrInfinity, Field(ge=1 / MAX_RATE_FACTOR)]
Validations = Annotated[int, Field(ge=0)]


def to_steps(key: str, length: Length, steps_per_epoch: int) -> int:
    """Return the value `length` of the config key `key` in optimizer steps."""
    steps: float
    if isinstance(length, int) and length >= 0:
        steps = length
    elif isinstance(length, float) and 0 <= length <= 1:
        steps = length * steps_per_epoch
    elif isinstance(length, float) and length > 1 and length.is_integer():  # 1e4
        steps = int(length)
    elif isinstance(length, str) and (match := re.fullmatch(r"(\d+\.?\d*) ?ep(ochs?)?", length)):
        steps = float(match[1]) * steps_per_epoch
    else:
        raise UserError(f"{key}={length} is not a length. Give steps (500) or epochs (3ep, 0.5ep).")
    return whole_steps(key, length, steps)


def whole_steps(key: str, length: Length, steps: float) -> int:
    """Round up the `steps` that the value `length` of the config key `key` comes to, unless they are absurd."""
    if steps > MAX_STEPS:
        raise UserError(f"{key}={length} is too long: the limit is {MAX_STEPS:,} steps.")
    return math.ceil(steps)


def _blend(start: float, end: float, progress: float, shape: str) -> float:
    if shape == "cosine":
        progress = (1 - math.cos(math.pi * progress)) / 2
    elif shape == "constant":
        progress = 0.0
    return start + (end - start) * progress


class Schedule:
    """A constant rate after an optional warm-up. Subclasses' clocks start when the warm-up ends.

    Args:
        warmup: how long the rate rises: steps, epochs as in `3ep`, or a share of the run as in `5%`.
        warmup_shape: how it rises.
        warmup_start: where it begins, as a multiple of the rate that follows.
    """

    @bounded("scheduler")
    def __init__(
        self,
        warmup: Length = 0,
        warmup_shape: Literal["linear", "cosine", "constant"] = "linear",
        warmup_start: RateFactor = 0.01,
    ) -> None:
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
        self._factor(self.main_steps - 1)

    def factor(self, step: int) -> float:
        """The multiple of `optimizer.lr` for the step with this zero-based index."""
        if step < self.warmup_steps:
            end = self._factor(0)
            return _blend(self.warmup_start * end, end, step / self.warmup_steps, self.warmup_shape)
        return self._factor(step - self.warmup_steps)

    def unreached(self, validations: int) -> list[str]:
        """Name the settings besides the warm-up that cannot act before the run ends. It follows `bind`."""
        return []

    def idle_arguments(self) -> dict[str, str]:
        """Return the arguments that have no effect beside the others, each with the cause and the fix."""
        cause = "There is no warm-up. Set scheduler.warmup, or leave it out."
        return {} if self.warmup_steps else dict.fromkeys(("warmup_shape", "warmup_start"), cause)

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
            return whole_steps(f"scheduler.{key}", length, float(length[:-1]) * whole / 100)
        return to_steps(f"scheduler.{key}", length, self.steps_per_epoch)


def _grown(gamma: float, times: int) -> float:
    """Return `gamma` to the power of `times`, unless that would raise the rate beyond all use."""
    if times * math.log(gamma) > math.log(MAX_RATE_FACTOR):
        raise UserError(
            f"scheduler.gamma={gamma} would raise the rate over {MAX_RATE_FACTOR}-fold in this run. "
            "It multiplies the rate, so a decay is below 1."
        )
    return gamma**times


class StepDecay(Schedule):
    """Multiplies the rate by `gamma` after each `every`.

    Args:
        every: steps, epochs as in `3ep`, or a share of the run as in `25%`.
        gamma: multiplies the rate each time.
    """

    @bounded("scheduler")
    def __init__(self, every: Length = "10ep", gamma: Gamma = 0.1, **warmup: Any) -> None:
        super().__init__(**warmup)
        self.every = every
        self.gamma = gamma

    def _factor(self, step: int) -> float:
        period = self._steps("every", self.every, self.main_steps)
        check_at_least("scheduler.every", period)
        return _grown(self.gamma, step // period)

    def unreached(self, validations: int) -> list[str]:
        is_reached = self._steps("every", self.every, self.main_steps) < self.main_steps
        return [] if is_reached else [f"scheduler.every={self.every}"]


class MultiStepDecay(Schedule):
    """Multiplies the rate by `gamma` at each milestone.

    Args:
        milestones: each in steps, in epochs as in `3ep`, or a share of the run as in `50%`.
        gamma: multiplies the rate each time.
    """

    @bounded("scheduler")
    def __init__(self, milestones: Sequence[Length] = (), gamma: Gamma = 0.1, **warmup: Any) -> None:
        super().__init__(**warmup)
        self.milestones = milestones
        self.gamma = gamma

    def _factor(self, step: int) -> float:
        passed = [step >= self._steps("milestones", each, self.main_steps) for each in self.milestones]
        return _grown(self.gamma, sum(passed))

    def idle_arguments(self) -> dict[str, str]:
        idle = {} if self.milestones else {"gamma": "Set scheduler.milestones, or leave it out."}
        return super().idle_arguments() | idle

    def unreached(self, validations: int) -> list[str]:
        def is_late(each: Length) -> bool:
            if isinstance(each, str) and each.endswith("%"):  # which only rounding puts at a short run's end
                return float(each[:-1]) >= 100
            return self._steps("milestones", each, self.main_steps) >= self.main_steps

        late = [str(each) for each in self.milestones if is_late(each)]
        return [f"{', '.join(late)} of scheduler.milestones"] if late else []


class Cosine(Schedule):
    """Half a cosine, down to `final_factor` times the rate.

    Args:
        final_factor: the last rate, as a multiple of `optimizer.lr`.
    """

    @bounded("scheduler")
    def __init__(self, final_factor: RateFactor = 0.0, **warmup: Any) -> None:
        super().__init__(**warmup)
        self.final_factor = final_factor

    def _factor(self, step: int) -> float:
        return _blend(1.0, self.final_factor, min(1.0, step / self.main_steps), "cosine")


class OneCycle(Schedule):
    """torch's OneCycleLR, with `optimizer.lr` as the peak.

    Args:
        pct_start: the share of the run in which the rate rises.
        shape: that of the rise and the fall.
        div_factor: the first rate is the peak divided by this.
        final_div_factor: the last rate is the first divided by this.
        cycle_momentum: move the momentum, or Adam's first beta, against the rate.
        base_momentum: the momentum at the peak.
        max_momentum: the momentum at both ends.
    """

    @bounded("scheduler")
    def __init__(
        self,
        pct_start: Fraction = 0.3,
        shape: Literal["cosine", "linear"] = "cosine",
        div_factor: Divisor = 25.0,
        final_div_factor: Divisor = 1e4,
        cycle_momentum: bool = True,
        base_momentum: BelowOne = 0.85,
        max_momentum: BelowOne = 0.95,
        **warmup: Any,
    ) -> None:
        super().__init__(**warmup)
        self.pct_start = pct_start
        self.shape = shape
        self.cycle_momentum = cycle_momentum
        self.factors = (1 / div_factor, 1.0, 1 / div_factor / final_div_factor)
        self.momenta = (max_momentum, base_momentum, max_momentum)

    def _factor(self, step: int) -> float:
        return self._along(self.factors, step)

    def momentum(self, step: int) -> float | None:
        return self._along(self.momenta, max(0, step - self.warmup_steps)) if self.cycle_momentum else None

    def idle_arguments(self) -> dict[str, str]:
        cause = "Add scheduler.cycle_momentum=true, or leave it out."
        idle = {} if self.cycle_momentum else dict.fromkeys(("base_momentum", "max_momentum"), cause)
        return super().idle_arguments() | idle

    def _along(self, values: tuple[float, float, float], step: int) -> float:
        peak = self.pct_start * self.main_steps - 1
        last = self.main_steps - 1
        if step <= peak:
            return _blend(values[0], values[1], step / peak if peak else 0.0, self.shape)
        return _blend(values[1], values[2], min(1.0, (step - peak) / max(last - peak, 1e-9)), self.shape)


class Plateau(Schedule):
    """Multiplies the rate by `gamma` when `monitor` has not improved for over `patience` validations.

    Args:
        monitor: the validation metric to watch.
        mode: whether it should fall or rise. In a config, `auto` asks the task.
        gamma: multiplies the rate each time.
        patience: how many validations in a row may bring no gain.
        threshold: the least that counts as a gain, as a share of the best value.
        cooldown: the validations after each fall that are not counted.
        min_factor: the lowest rate, as a multiple of `optimizer.lr`.
    """

    @bounded("scheduler")
    def __init__(
        self,
        monitor: str = "loss",
        mode: Literal["min", "max"] = "min",
        gamma: Annotated[float, Field(gt=0, le=1)] = 0.1,
        patience: Validations = 10,
        threshold: Fraction = 1e-4,
        cooldown: Validations = 0,
        min_factor: Fraction = 0.0,
        **warmup: Any,
    ) -> None:
        super().__init__(**warmup)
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

    def unreached(self, validations: int) -> list[str]:
        # The first validation sets the score to beat, and no step follows the last.
        return [f"scheduler.patience={self.patience}"] if self.patience + 2 >= validations else []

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
