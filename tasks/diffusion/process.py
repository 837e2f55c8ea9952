"""The forward process: how much noise each step holds, and what the network is asked for."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from taskzoo.errors import UserError, check_choice

#: Below this, the last beta of the linear schedule, 20 / T, reaches 1.
SHORTEST = {"linear": 21, "cosine": 2}


def make_betas(schedule: str, timesteps: int, beta_range: Sequence[float] | None = None) -> Tensor:
    """Return the variance that each step adds, in float64."""
    check_choice("task.schedule", schedule, SHORTEST)
    shortest = 2 if beta_range else SHORTEST[schedule]
    if not isinstance(timesteps, int) or timesteps < shortest:
        raise UserError(
            f"task.timesteps={timesteps} does not make a {schedule} schedule. "
            f"It takes a whole number, and the shortest valid one is {shortest}."
        )
    if schedule == "cosine":
        if beta_range:
            raise UserError("task.beta_range is for task.schedule=linear. Set it to null.")
        progress = torch.arange(timesteps + 1, dtype=torch.float64) / timesteps
        kept = torch.cos(math.pi / 2 * (progress + 0.008) / 1.008) ** 2
        return (1 - kept[1:] / kept[:-1]).clamp(max=0.999)
    ends = beta_range or (0.1 / timesteps, 20 / timesteps)
    if len(ends) != 2 or not 0 < ends[0] <= ends[1] < 1:
        raise UserError(f"task.beta_range={list(ends)} must be [first, last], rising, between 0 and 1.")
    return torch.linspace(ends[0], ends[1], timesteps, dtype=torch.float64)


class NoiseProcess(nn.Module):
    """x_t = signal[t] x + sigma[t] n, for t from 0 to `timesteps` - 1."""

    signal: Tensor
    sigma: Tensor
    loss_weight: Tensor

    def __init__(
        self,
        schedule: str = "linear",
        timesteps: int = 1000,
        beta_range: Sequence[float] | None = None,
        prediction: str = "noise",
        min_snr: float | None = None,
    ) -> None:
        super().__init__()
        check_choice("task.prediction", prediction, ("noise", "v"))
        if min_snr is not None and not min_snr > 0:
            raise UserError(f"task.min_snr={min_snr} must be above 0, such as 5; null turns it off.")
        kept = torch.cumprod(1 - make_betas(schedule, timesteps, beta_range), 0)
        self.timesteps, self.predicts_v = timesteps, prediction == "v"
        #: signal^2 as Python floats, from which samplers work out their coefficients in double precision.
        self.signal_power: list[float] = kept.tolist()
        weight = torch.ones_like(kept)
        if min_snr is not None:  # Hang et al. 2023
            snr = kept / (1 - kept)
            weight = snr.clamp(max=min_snr) / (snr + 1 if self.predicts_v else snr)
        for name, table in (("signal", kept.sqrt()), ("sigma", (1 - kept).sqrt()), ("loss_weight", weight)):
            self.register_buffer(name, table.float(), persistent=False)

    def step_at(self, fraction: Tensor) -> Tensor:
        """Turn fractions of the schedule, from 0 to 1, into steps."""
        return (fraction * self.timesteps).long().clamp(max=self.timesteps - 1)

    def network_time(self, step: Tensor) -> Tensor:
        return step * (1000 / self.timesteps)

    def scales(self, step: Tensor) -> tuple[Tensor, Tensor]:
        """Return signal and sigma, shaped to multiply a batch of images."""
        return self.signal[step].view(-1, 1, 1, 1), self.sigma[step].view(-1, 1, 1, 1)

    def add_noise(self, image: Tensor, noise: Tensor, step: Tensor) -> Tensor:
        signal, sigma = self.scales(step)
        return signal * image + sigma * noise

    def target(self, image: Tensor, noise: Tensor, step: Tensor) -> Tensor:
        """What the network should answer."""
        if not self.predicts_v:
            return noise
        signal, sigma = self.scales(step)
        return signal * noise - sigma * image

    def as_noise_error(self, squared_error: Tensor, step: Tensor) -> Tensor:
        """Express a squared error in the target as the squared error in the noise that it implies."""
        return squared_error * self.signal[step] ** 2 if self.predicts_v else squared_error

    def clean_estimate(self, noisy: Tensor, output: Tensor, step: int) -> Tensor:
        """Return the image that the network's `output` implies."""
        power = self.signal_power[step]
        signal, sigma = math.sqrt(power), math.sqrt(1 - power)
        return signal * noisy - sigma * output if self.predicts_v else (noisy - sigma * output) / signal
