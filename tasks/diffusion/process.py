"""The forward process: how much noise each step holds, and what the network is asked for."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from taskzoo.errors import UserError, check_choice, check_within
from taskzoo.models.noise_schedules import make_betas

MAX_TIMESTEPS = 100_000
MAX_SNR = 10**6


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
        if min_snr is not None and min_snr != math.inf:
            check_within("task.min_snr", min_snr, 0, MAX_SNR)
        check_within("task.timesteps", timesteps, 1, MAX_TIMESTEPS)
        kept = torch.cumprod(1 - make_betas(schedule, timesteps, beta_range), 0)
        if kept[0] == 1 or kept[-1] == 0:  # samplers divide by both the signal and the noise
            raise UserError(
                f"task.beta_range={beta_range} leaves no noise at the first step, or no signal at the last. "
                "DDPM's is [0.0001, 0.02] for 1,000 steps."
            )
        self.timesteps = timesteps
        self.predicts_v = prediction == "v"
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
        signal = math.sqrt(power)
        sigma = math.sqrt(1 - power)
        return signal * noisy - sigma * output if self.predicts_v else (noisy - sigma * output) / signal
