"""Euler's and Heun's methods, DDIM, DDPM and DPM-Solver++ (2M), each for every process.

Coefficients are worked out in Python floats, because in float32 some variances round to below zero.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from taskzoo.errors import UserError, check_choice
from taskzoo.tasks.diffusion.process import Level, NoiseProcess

USUAL_STEPS = {"dpmpp_2m": 20, "euler": 50, "heun": 18, "ddim": 50, "ddpm": 1000}
#: A multistep solver extrapolates, so it needs steps of similar length in log SNR. Heun's needs EDM's range.
USUAL_SPACING = {"dpmpp_2m": "quadratic", "heun": "karras"}
#: Heun's correction grows with the first sigma. The cosine schedule begins at 20,000, where it swamps the image.
MAX_HEUN_SIGMA = 1000

#: From noisy images and their position to the estimate of the clean ones.
Denoise = Callable[[Tensor, float], Tensor]
Noise = Callable[[], Tensor]


class State(NamedTuple):
    """One point of a trajectory. The last `clean` is the sample."""

    position: float
    level: Level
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
        return torch.from_numpy(np.stack(draws)).to(self.device, non_blocking=True)


class Sampler:
    """Goes from noise to images through the positions in `times`. The task documents the arguments."""

    def __init__(
        self,
        process: NoiseProcess,
        method: str = "dpmpp_2m",
        steps: int | None = None,
        spacing: str = "auto",
        eta: float = 0.0,
        variance: str = "small",
        clip: bool = True,
    ) -> None:
        if eta and method != "ddim":
            raise UserError(f"task.eta={eta} has no effect on {method}. Add task.sampler=ddim.")
        if variance == "large" and method != "ddpm":
            raise UserError(f"task.variance=large has no effect on {method}. Add task.sampler=ddpm.")
        self.process = process
        self.method = method
        self.times = process.grid(_step_count(process, method, steps), _spacing(process, method, spacing))
        self.eta = 1.0 if method == "ddpm" else eta
        self.large_variance = variance == "large"
        self.clip = clip
        self.repeats = 1
        first = process.level(self.times[0])
        if method == "heun" and len(self.times) > 1 and first.b > MAX_HEUN_SIGMA * process.ode_scale(first):
            raise UserError(
                "task.sampler=heun is unstable at this schedule's last step. Use task.spacing=auto."
            )

    def for_editing(self, strength: float, repeats: int) -> Self:
        """Return a copy that runs the last `strength` of the steps, and takes each one `repeats` times."""
        edited = copy.copy(self)
        edited.times = self.times[-max(1, round(strength * len(self.times))) :]
        edited.repeats = repeats
        return edited

    def trajectory(self, denoise: Denoise, noise: Noise, start: Tensor | None = None) -> Iterator[State]:
        """Yield one state for each position. It begins with pure noise, or with the image `start` noised."""

        def evaluate(noisy: Tensor, position: float) -> State:
            clean = denoise(noisy, position)
            level = self.process.level(position)
            return State(position, level, noisy, clean.clamp(-1, 1) if self.clip else clean)

        first = self.process.level(self.times[0])
        noisy = math.hypot(first.a, first.b) * noise() if start is None else first.add_noise(start, noise())
        state = evaluate(noisy, self.times[0])
        before = None
        for position in self.times[1:]:
            yield state
            following = self.process.level(position)
            for _ in range(self.repeats - 1):  # RePaint (Lugmayr et al. 2022): a step down, and back up
                lower = self._advance(state, state.clean, following, noise)
                state = evaluate(_renoise(lower, following, state.level, noise()), state.position)
                before = None
            aim = _extrapolate(before, state, following) if self.method == "dpmpp_2m" else state.clean
            noisy = self._advance(state, aim, following, noise)
            if self.method == "heun":
                noisy = self._correct(state, evaluate(noisy, position))
            before = state
            state = evaluate(noisy, position)
        yield state

    def _advance(self, state: State, clean: Tensor, following: Level, noise: Noise) -> Tensor:
        """Take Euler's step, with `eta` of fresh noise (Song et al. 2021, equation 12)."""
        now = state.level
        removed = 1 - _sigma_ratio(following, now) ** 2
        fresh_variance = self.eta**2 * removed * following.b**2
        carried = math.sqrt(max(0.0, following.b**2 - fresh_variance)) / now.b
        mean = carried * state.noisy + (following.a - carried * now.a) * clean
        if not self.eta:
            return mean
        return mean + math.sqrt(removed * now.b**2 if self.large_variance else fresh_variance) * noise()

    def _correct(self, state: State, trial: State) -> Tensor:
        """Return where Euler's step from `state` to `trial` would have led with the mean of their slopes."""
        scale = self.process.ode_scale(state.level)
        trial_scale = self.process.ode_scale(trial.level)
        slope = (state.noisy - scale * state.clean) / state.level.b
        trial_slope = (trial.noisy - trial_scale * trial.clean) / trial.level.b
        length = trial.level.b / trial_scale - state.level.b / scale
        return trial.noisy + trial_scale * length / 2 * (trial_slope - slope)


def _sigma_ratio(lower: Level, higher: Level) -> float:
    """Return one level's b / a over the other's. It is 0 where the higher one has no signal."""
    return float(lower.b * higher.a / (lower.a * higher.b))


def _extrapolate(before: State | None, state: State, following: Level) -> Tensor:
    """DPM-Solver++ (2M) is Euler's step towards this estimate (Lu et al. 2022, algorithm 2)."""
    if before is None or not before.level.a:
        return state.clean
    last = math.log(_sigma_ratio(state.level, before.level))
    coming = math.log(_sigma_ratio(following, state.level))
    return state.clean + coming / (2 * last) * (state.clean - before.clean)


def _renoise(noisy: Tensor, lower: Level, higher: Level, noise: Tensor) -> Tensor:
    """Take `noisy` from one level of the forward process up to another."""
    return higher.a / lower.a * noisy + higher.b * math.sqrt(1 - _sigma_ratio(lower, higher) ** 2) * noise


def _step_count(process: NoiseProcess, method: str, steps: int | None) -> int:
    most = process.timesteps
    if steps is None:
        return most if method == process.name else min(USUAL_STEPS[method], most)
    if not (isinstance(steps, int) and 1 <= steps <= most):
        nearest = round(min(steps, most)) if steps >= 1 else 1
        limit = f"task.timesteps={most}" if process.name == "ddpm" else f"{most:,}"
        raise UserError(
            f"task.sampling_steps={steps} must be a whole number from 1 to {limit}. "
            f"The nearest valid value is {nearest}."
        )
    return steps


def _spacing(process: NoiseProcess, method: str, spacing: str) -> str:
    check_choice("task.spacing", spacing, ("auto", *process.spacings))
    if spacing != "auto":
        return spacing
    return USUAL_SPACING[method] if USUAL_SPACING.get(method) in process.spacings else process.spacings[0]
