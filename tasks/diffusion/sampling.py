"""DDPM, DDIM and DPM-Solver++ (2M).

Coefficients are worked out in Python floats, because in float32 some variances round to below zero.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from taskzoo.errors import UserError, check_choice, check_within

USUAL_STEPS = {"dpmpp_2m": 20, "ddim": 50, "ddpm": None}
MAX_ETA = 10

#: From noisy images and their step to the estimate of the clean ones.
Denoise = Callable[[Tensor, int], Tensor]


class State(NamedTuple):
    """One point of a trajectory. The last `clean` is the sample."""

    step: int
    noisy: Tensor
    clean: Tensor


class SeededNoise:
    """A stream of noise for each image, so that none depends on its batch or device."""

    def __init__(self, seeds: Sequence[int], shape: Sequence[int], device: torch.device) -> None:
        # NumPy, because torch's CPU generator keeps 32 bits of a seed, and 50,000 of those collide.
        self.streams = [np.random.default_rng(seed) for seed in seeds]
        self.shape = tuple(shape)
        self.device = device

    def __call__(self) -> Tensor:
        draws = [stream.standard_normal(self.shape, dtype=np.float32) for stream in self.streams]
        return torch.from_numpy(np.stack(draws)).to(self.device)


def time_grid(timesteps: int, count: int, spacing: str) -> list[int]:
    """Return `count` different steps, from the last down to 0."""
    if count == 1:
        return [timesteps - 1]
    last = count - 1
    if spacing == "uniform":
        return [(timesteps - 1) * index // last for index in range(last, -1, -1)]
    # Without the linear term, the lowest steps would round to the same number.
    return [index + (timesteps - count) * index**2 // last**2 for index in range(last, -1, -1)]


class Sampler:
    """Walks from noise to images over the steps in `times`."""

    def __init__(
        self,
        signal_power: Sequence[float],
        method: str = "dpmpp_2m",
        steps: int | None = None,
        spacing: str = "auto",
        eta: float = 0.0,
        variance: str = "small",
        clip: bool = True,
    ) -> None:
        check_choice("task.sampler", method, USUAL_STEPS)
        check_choice("task.spacing", spacing, ("auto", "uniform", "quadratic"))
        check_choice("task.variance", variance, ("small", "large"))
        check_within("task.eta", eta, 0, MAX_ETA)
        if eta and method != "ddim":
            raise UserError(f"task.eta={eta} has no effect on {method}. Add task.sampler=ddim.")
        if variance == "large" and method != "ddpm":
            raise UserError(f"task.variance=large has no effect on {method}. Add task.sampler=ddpm.")
        timesteps = len(signal_power)
        if steps is None:
            steps = min(USUAL_STEPS[method] or timesteps, timesteps)
        if not (isinstance(steps, int) and 1 <= steps <= timesteps):
            nearest = round(min(steps, timesteps)) if steps >= 1 else 1
            raise UserError(
                f"task.sampling_steps={steps} must be a whole number from 1 to task.timesteps={timesteps}. "
                f"The nearest valid value is {nearest}."
            )
        self.multistep = method == "dpmpp_2m"
        if spacing == "auto":
            # A multistep solver extrapolates, so it needs steps of similar length in log SNR.
            spacing = "quadratic" if self.multistep else "uniform"
        self.signal_power = signal_power
        self.times = time_grid(timesteps, steps, spacing)
        self.eta = 1.0 if method == "ddpm" else eta
        self.large_variance = variance == "large"
        self.clip = clip

    def trajectory(self, denoise: Denoise, noise: Callable[[], Tensor]) -> Iterator[State]:
        """Yield one state for each call of `denoise`. `noise` gives the start, then any fresh noise."""
        noisy = noise()
        before = None
        for step, following in zip(self.times, [*self.times[1:], None], strict=True):
            clean = denoise(noisy, step)
            state = State(step, noisy, clean.clamp(-1, 1) if self.clip else clean)
            yield state
            if following is not None:
                aim = self._extrapolate(before, state, following) if self.multistep else state.clean
                noisy = self._advance(state, aim, following, noise)
                before = state

    def _extrapolate(self, before: State | None, state: State, following: int) -> Tensor:
        """DPM-Solver++ (2M) is a DDIM step towards this estimate (Lu et al. 2022, algorithm 2)."""
        if before is None:
            return state.clean
        powers = (self.signal_power[step] for step in (before.step, state.step, following))
        past, present, future = (math.log(power / (1 - power)) for power in powers)
        return state.clean + (future - present) / (2 * (present - past)) * (state.clean - before.clean)

    def _advance(self, state: State, clean: Tensor, following: int, noise: Callable[[], Tensor]) -> Tensor:
        """Song et al. 2021, equation 12, with the noise worked out again from the clipped estimate."""
        now = self.signal_power[state.step]
        then = self.signal_power[following]
        beta = 1 - now / then
        fresh_variance = self.eta**2 * beta * (1 - then) / (1 - now)
        carried = math.sqrt(max(0.0, 1 - then - fresh_variance) / (1 - now))
        mean = carried * state.noisy + (math.sqrt(then) - carried * math.sqrt(now)) * clean
        if not self.eta:
            return mean
        return mean + math.sqrt(beta if self.large_variance else fresh_variance) * noise()
