"""Denoising without clean images: Noise2Void (Krull et al. 2019), with the posterior of Laine et al. (2019).

The network predicts a hidden pixel's mean and variance from its surroundings. That variance is the noise's, plus
what the surroundings leave open of the signal. The pixel's own value then corrects the mean by the second share.
"""

from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.core.bounds import bounded
from taskzoo.datamodules.sr.batch import CountedBatch, PairBatch
from taskzoo.errors import UserError
from taskzoo.tasks.sr.baselines import blurred_blind
from taskzoo.tasks.sr.previews import centre
from taskzoo.tasks.sr.task import SuperResolution

#: A new network's variance is that of a deviation of a tenth of the range.
FIRST_LOG_VARIANCE = -4.6
LEAST_LOG_VARIANCE = -14.0
#: This share of an image is taken to be so smooth that its predicted variance is all noise.
SMOOTH_SHARE = 0.2
FITTING_ROUNDS = 12
#: Training changes a crop's contrast by up to so many doublings, either way.
CONTRAST_OCTAVES = 0.75
#: Validation hides the pixels of a central square of this side.
BLIND_SIDE = 512


class Denoised(NamedTuple):
    image: Tensor
    #: For the central square: each pixel's guess while it was hidden. Not every baseline has one.
    blind: Tensor | None = None
    log_variance: Tensor | None = None


class Noise2Void(SuperResolution):
    """Learns to denoise from noisy images alone. Their noise must be independent from pixel to pixel.

    The loss and `blind_rmse` compare hidden pixels with their guesses, so copying gains nothing. Where the data has
    clean images, the result is scored against them too.

    Args:
        model: Gives each channel's mean, and then the logarithm of each one's variance.
        hide_every: One pixel in each square of this side is hidden at a time. Predicting takes one pass of the
            network for each pixel of the square.
        shared: The arguments of `SuperResolution`.
    """

    lead_metric = "blind_rmse"
    needs_truth = False

    @bounded("task")
    def __init__(
        self, model: nn.Module, *, hide_every: Annotated[int, Field(ge=2, le=16)] = 4, **shared: Any
    ) -> None:
        shared = {"scale": 1, "channels": 1, **shared}
        super().__init__(model, **shared)
        if self.scale != 1:
            raise UserError(f"task.scale={self.scale}: Noise2Void cannot enlarge. Leave the key out.")
        self.hide_every = hide_every

    def idle_arguments(self) -> dict[str, str]:
        cause = "Noise2Void trains on the likelihood of hidden pixels alone. Leave it out."
        return super().idle_arguments() | {"losses": cause}

    def forward(self, *images: Tensor) -> Tensor:
        (image,) = images
        return posterior(image[:, : self.channels], *self._predict_all_hidden(image))

    def loss(self, batch: PairBatch) -> dict[str, Tensor]:
        seed = torch.as_tensor(batch.seed).view(-1, 1, 1, 1)
        noisy = with_other_contrast(batch.low, seed // self.hide_every**2)
        hidden = self._hidden(noisy, seed)
        guess = self._predict(torch.where(hidden, mean_of_ring(noisy), noisy))
        errors = negative_log_likelihood(noisy[:, : self.channels], *guess)
        return {"nll": (errors * hidden).mean() * self.hide_every**2}

    # Scoring. The base class scores plain images, so each of these unwraps or wraps a `Denoised`.

    def predict(self, batch: PairBatch) -> Any:
        noisy = centre(batch.low, BLIND_SIDE)
        noisy = noisy if self.neighbours else noisy.expand(-1, self.channels, -1, -1)
        return Denoised(self.upscale(batch.low), *self._predict_all_hidden(noisy))

    def validation_loss(self, batch: PairBatch, prediction: Any) -> dict[str, Tensor]:
        errors = negative_log_likelihood(self._observed(batch), prediction.blind, prediction.log_variance)
        return {"nll": errors.mean()}

    def baselines(self, batch: PairBatch) -> dict[str, Any]:
        images = {} if batch.high is None else super().baselines(batch)
        blur = Denoised(
            images.pop("Gaussian blur", self._own_plane(batch.low)), blurred_blind(self._observed(batch))
        )
        return {"Gaussian blur": blur} | {name: Denoised(image) for name, image in images.items()}

    def sample_scores(self, batch: PairBatch, prediction: Any) -> dict[str, Tensor]:
        scores = {}
        if prediction.blind is not None:
            error = (prediction.blind - self._observed(batch)).double().square().flatten(1).mean(1).sqrt()
            scores["blind_rmse"] = error * (batch.span if isinstance(batch, CountedBatch) else 255)
        return scores if batch.high is None else scores | super().sample_scores(batch, prediction.image)

    def preview(self, batch: PairBatch, prediction: Any) -> dict[str, Tensor]:
        return super().preview(batch, prediction.image)

    def _observed(self, batch: PairBatch) -> Tensor:
        return centre(self._own_plane(batch.low), BLIND_SIDE)

    # Hiding.

    def _hidden(self, image: Tensor, turn: Tensor | int) -> Tensor:
        """Return which pixels a turn hides. It does so in all channels and planes, which may be copies."""
        rows, columns = (
            torch.arange(side, device=image.device) % self.hide_every for side in image.shape[2:]
        )
        return rows[:, None] * self.hide_every + columns == turn % self.hide_every**2

    def _predict(self, image: Tensor) -> tuple[Tensor, Tensor]:
        output = self.network(image).float()
        if output.shape[1] != 2 * self.channels:
            raise UserError(
                f"model: Noise2Void needs {2 * self.channels} output channels, for a mean and a variance, but got "
                f"{output.shape[1]}. Use model=restoration_unet model.variance=true."
            )
        mean, log_variance = output.split(self.channels, 1)
        return mean, (log_variance + FIRST_LOG_VARIANCE).clamp(min=LEAST_LOG_VARIANCE)

    def _predict_all_hidden(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return each pixel's mean and log variance, from the pass in which it was hidden."""
        filling = mean_of_ring(image)
        mean = log_variance = torch.zeros_like(image[:, : self.channels], dtype=torch.float32)
        for turn in range(self.hide_every**2):
            hidden = self._hidden(image, turn)
            its_mean, its_log_variance = self._predict(torch.where(hidden, filling, image))
            mean = torch.where(hidden, its_mean, mean)
            log_variance = torch.where(hidden, its_log_variance, log_variance)
        return mean, log_variance


def with_other_contrast(image: Tensor, seed: Tensor) -> Tensor:
    """Files' percentiles scale their noise unequally, so the network must learn to see its strength, not recall it."""
    octaves = CONTRAST_OCTAVES * (seed % 101 / 50 - 1)
    return 0.5 + (image - 0.5) * torch.exp2(octaves)


def mean_of_ring(image: Tensor) -> Tensor:
    """Return the mean of each pixel's eight neighbours, or of those that the image has. It never reads the pixel."""

    def total(values: Tensor) -> Tensor:
        padded = functional.pad(values, (1, 1, 1, 1))
        sides = padded[..., :-2] + padded[..., 2:]
        rows = sides + padded[..., 1:-1]
        return rows[..., :-2, :] + sides[..., 1:-1, :] + rows[..., 2:, :]

    return total(image) / total(torch.ones_like(image[:1, :1])).clamp(min=1)


def negative_log_likelihood(noisy: Tensor, mean: Tensor, log_variance: Tensor) -> Tensor:
    """Return it for each pixel under a Gaussian, less its value for a perfect guess of the least variance."""
    return ((noisy - mean).square() * torch.exp(-log_variance) + log_variance - LEAST_LOG_VARIANCE) / 2


def posterior(noisy: Tensor, mean: Tensor, log_variance: Tensor) -> Tensor:
    """Move the predicted mean towards the observed pixel, by the share of the variance that is not noise."""
    variance = log_variance.exp()
    return mean + (1 - noise_variance(mean, variance) / variance).clamp(0, 1) * (noisy - mean)


def noise_variance(brightness: Tensor, variance: Tensor) -> Tensor:
    """Return the line against brightness, as of shot and read noise, that `SMOOTH_SHARE` of the variances lie below.

    This is quantile regression by reweighted least squares, for each image and channel. It needs no sorting.
    """

    def weighted_mean(values: Tensor) -> Tensor:
        return (weights * values).mean((2, 3), keepdim=True) / weights.mean((2, 3), keepdim=True)

    weights = 1 / variance
    for _ in range(FITTING_ROUNDS):
        level = weighted_mean(variance)
        offsets = brightness - weighted_mean(brightness)
        slope = weighted_mean(offsets * variance) / (weighted_mean(offsets.square()) + 1e-8)
        line = level + slope.clamp(min=0) * offsets
        errors = (variance - line) / level
        weights = torch.where(errors > 0, SMOOTH_SHARE, 1 - SMOOTH_SHARE) / errors.abs().clamp(min=0.01)
    return line
