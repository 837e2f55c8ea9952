"""The forward processes. Each one says how much noise a position holds, and what the network is asked for there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from taskzoo.errors import UserError
from taskzoo.models.noise_schedules import make_betas

MAX_TIMESTEPS = 100_000
#: The range of EDM's noise levels in sampling, and the power that spaces them.
SIGMA_MIN = 0.002
SIGMA_MAX = 80.0
RHO = 7
#: Uniform draws are kept this far from 0 and 1, where a normal quantile is infinite.
MARGIN = 1e-6

#: In sampling, one float for all images. In training, a B x 1 x 1 x 1 tensor.
Number = Tensor | float


@dataclass(frozen=True)
class Level:
    """A point of a process: the noisy image is z = a x + b n, and the network is asked for p x + q n."""

    a: Number
    b: Number
    p: Number
    q: Number
    time: Number  # as the network takes it
    input_scale: Number = 1.0  # the network sees z times this

    def add_noise(self, image: Tensor, noise: Tensor) -> Tensor:
        return self.a * image + self.b * noise

    def target(self, image: Tensor, noise: Tensor) -> Tensor:
        return self.p * image + self.q * noise

    def clean_estimate(self, noisy: Tensor, output: Tensor) -> Tensor:
        """Solve the two equations above for x, given z and the network's `output`."""
        return (self.q * noisy - self.b * output) / self._determinant

    @property
    def image_gain(self) -> Number:
        """Turns a squared error in the target into the one in x that it implies."""
        return (self.b / self._determinant) ** 2

    @property
    def noise_gain(self) -> Number:
        """Turns a squared error in the target into the one in n that it implies."""
        return (self.a / self._determinant) ** 2

    def min_snr_weight(self, cap: float) -> Tensor:
        """Return the weight that makes the loss min(SNR, cap) times the error in x (Hang et al. 2023)."""
        return torch.as_tensor(self.noise_gain).clamp(max=torch.as_tensor(cap * self.image_gain))

    @property
    def _determinant(self) -> Number:
        return self.a * self.q - self.b * self.p


class NoiseProcess(nn.Module):
    """Gives the `Level` of each position. A position is DDPM's step, EDM's sigma or the flow's time."""

    name: ClassVar[str]
    position_name: ClassVar[str] = "t"
    #: The options of `task.spacing`.
    spacings: ClassVar[tuple[str, ...]]
    #: The most steps that a sampler may take.
    timesteps = MAX_TIMESTEPS
    #: In words: what the network takes, and the name of what it gives.
    noisy_meaning: str
    time_meaning: str
    output_name: str

    def level(self, position: Number) -> Level:
        raise NotImplementedError

    def position_at(self, fraction: Tensor) -> Tensor:
        """Return the positions that these uniform draws from 0..1 stand for in training."""
        raise NotImplementedError

    def position_of(self, sigma: float) -> float:
        """Return the position where the noise is `sigma` times the signal."""
        raise NotImplementedError

    def grid(self, count: int, spacing: str) -> Sequence[float]:
        """Return `count` falling positions for a sampler."""
        raise NotImplementedError

    def training_level(self, fraction: Tensor) -> Level:
        return self.level(self.position_at(fraction).view(-1, 1, 1, 1))

    def ode_scale(self, level: Level) -> Number:
        """Return s, such that Heun's method follows z / s over b / s."""
        return 1.0


class DDPM(NoiseProcess):
    """A signal and a noise whose powers sum to 1, at steps from 0 to `timesteps` - 1 (Ho et al. 2020)."""

    name = "ddpm"
    spacings = ("uniform", "quadratic", "karras")
    noisy_meaning = "x scaled and noised to step t"
    scales: Tensor

    def __init__(
        self,
        schedule: str | Sequence[float] = "linear",
        timesteps: int = 1000,
        beta_range: Sequence[float] | None = None,
        prediction: str = "noise",
    ) -> None:
        super().__init__()
        self.betas = make_betas(schedule, timesteps, beta_range)
        kept = torch.cumprod(1 - self.betas, 0)
        if kept[0] == 1 or kept[-1] == 0:  # samplers divide by both the signal and the noise
            key = f"task.beta_range={beta_range}" if isinstance(schedule, str) else "task.schedule"
            raise UserError(
                f"{key} leaves no noise at the first step, or no signal at the last. "
                "DDPM's betas run from 0.0001 to 0.02 in 1,000 steps."
            )
        self.schedule = schedule
        self.timesteps = timesteps
        self.time_meaning = f"1000 t / T, where T = {timesteps}"
        self.output_name = prediction
        # Samplers need double precision, and may stop between two steps.
        self._steps = np.arange(timesteps, dtype=np.float64)
        self._log_sigmas = (((1 - kept).log() - kept.log()) / 2).numpy()
        self.register_buffer("scales", torch.stack([kept, 1 - kept]).sqrt().float(), persistent=False)

    def level(self, position: Number) -> Level:
        a: Number
        b: Number
        if isinstance(position, Tensor):
            a, b = self.scales[:, position]
        else:
            sigma = math.exp(np.interp(position, self._steps, self._log_sigmas))
            a = 1 / math.hypot(1, sigma)
            b = sigma * a
        time = position * (1000 / self.timesteps)
        if self.output_name == "v":
            return Level(a, b, -b, a, time)
        return Level(a, b, 1.0, 0.0, time) if self.output_name == "image" else Level(a, b, 0.0, 1.0, time)

    def position_at(self, fraction: Tensor) -> Tensor:
        return (fraction * self.timesteps).long().clamp(max=self.timesteps - 1)

    def position_of(self, sigma: float) -> float:
        return float(np.interp(math.log(sigma), self._log_sigmas, self._steps))

    def grid(self, count: int, spacing: str) -> Sequence[float]:
        if count == 1:
            return [self.timesteps - 1]
        if spacing == "karras":
            least, most = np.exp(self._log_sigmas[[0, -1]])
            top = SIGMA_MAX if least < SIGMA_MAX < most else most
            return [self.position_of(sigma) for sigma in karras_sigmas(count, least, top)]
        last = count - 1
        if spacing == "uniform":
            return [(self.timesteps - 1) * index // last for index in range(last, -1, -1)]
        # Without the linear term, the lowest steps would round to the same number.
        return [index + (self.timesteps - count) * index**2 // last**2 for index in range(last, -1, -1)]

    def ode_scale(self, level: Level) -> Number:
        return level.a


class EDM(NoiseProcess):
    """Noise added to the unscaled image, with an input and a target of unit variance (Karras et al. 2022)."""

    name = "edm"
    position_name = "sigma"
    spacings = ("karras",)
    time_meaning = "ln(sigma) / 4"
    output_name = "F"

    def __init__(self, sigma_data: float = 0.5, noise_draw: Sequence[float] | str = "auto") -> None:
        super().__init__()
        self.sigma_data = sigma_data
        self.log_sigma = _mean_and_deviation(noise_draw, (-1.2, 1.2))
        self.noisy_meaning = f"(x + sigma noise) / sqrt(sigma^2 + {sigma_data}^2)"

    def level(self, position: Number) -> Level:
        sigma = position
        spread = (sigma**2 + self.sigma_data**2) ** 0.5
        log_sigma = sigma.log() if isinstance(sigma, Tensor) else math.log(sigma)
        # The paper's (x - c_skip z) / c_out, written out in x and n.
        p = sigma / (self.sigma_data * spread)
        q = -self.sigma_data / spread
        return Level(1.0, sigma, p, q, time=log_sigma / 4, input_scale=1 / spread)

    def position_at(self, fraction: Tensor) -> Tensor:
        return _normal_quantile(fraction, *self.log_sigma).exp()

    def position_of(self, sigma: float) -> float:
        return sigma

    def grid(self, count: int, spacing: str) -> Sequence[float]:
        return karras_sigmas(count, SIGMA_MIN, SIGMA_MAX)


class RectifiedFlow(NoiseProcess):
    """A straight line from the image at t = 0 to the noise at t = 1 (Liu et al. 2022)."""

    name = "flow"
    spacings = ("uniform",)
    noisy_meaning = "(1 - t) x + t noise"
    time_meaning = "1000 t"
    output_name = "velocity"

    def __init__(self, shift: float = 1.0, noise_draw: Sequence[float] | str = "auto") -> None:
        super().__init__()
        self.shift = shift
        self.log_sigma = None if noise_draw == "uniform" else _mean_and_deviation(noise_draw, (0.0, 1.0))

    def level(self, position: Number) -> Level:
        return Level(1 - position, position, -1.0, 1.0, time=1000 * position)

    def position_at(self, fraction: Tensor) -> Tensor:
        if self.log_sigma is None:
            return fraction.clamp(MARGIN, 1 - MARGIN)
        return _normal_quantile(fraction, *self.log_sigma).sigmoid()  # as sigma is t / (1 - t)

    def position_of(self, sigma: float) -> float:
        return sigma / (1 + sigma)

    def grid(self, count: int, spacing: str) -> Sequence[float]:
        times = (index / count for index in range(count, 0, -1))
        return [self.shift * time / (self.shift * time + (1 - time)) for time in times]


def make_process(
    name: str, ddpm: DDPM, sigma_data: float, noise_draw: Sequence[float] | str, shift: float
) -> NoiseProcess:
    """Return the process that `task.process` names, and refuse keys that it would ignore."""
    if shift != 1 and name != "flow":
        raise UserError(f"task.shift={shift} has no effect on {name}. It is for task.process=flow.")
    if name == "edm":
        return EDM(sigma_data, noise_draw)
    if name == "flow":
        return RectifiedFlow(shift, noise_draw)
    if noise_draw not in ("auto", "uniform"):
        raise UserError(f"task.noise_draw={noise_draw} is for edm and flow. ddpm draws its steps uniformly.")
    return ddpm


def karras_sigmas(count: int, least: float, most: float) -> list[float]:
    """Return falling noise levels that are evenly spaced in their `RHO`th root."""
    return [float(root**RHO) for root in np.linspace(most ** (1 / RHO), least ** (1 / RHO), count)]


def _mean_and_deviation(draw: Sequence[float] | str, usual: tuple[float, float]) -> tuple[float, float]:
    if draw == "auto":
        return usual
    if isinstance(draw, str) or len(draw) != 2 or not (abs(draw[0]) <= 5 and 0 < draw[1] <= 5):
        raise UserError(
            f"task.noise_draw={draw} must be auto, or [mean, deviation] of ln(sigma) with a mean from -5 to 5 and "
            "a deviation above 0 and up to 5. task.process=flow also takes uniform."
        )
    return draw[0], draw[1]


def _normal_quantile(fraction: Tensor, mean: float, deviation: float) -> Tensor:
    return mean + deviation * math.sqrt(2) * torch.erfinv(2 * fraction.clamp(MARGIN, 1 - MARGIN) - 1)
