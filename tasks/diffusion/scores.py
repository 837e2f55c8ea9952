"""Scores a denoiser at noise and levels that each image's name fixes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from taskzoo.core.seeds import derive_seed
from taskzoo.datamodules.diffusion.batch import DiffusionBatch
from taskzoo.tasks.diffusion.ensembles import Ensemble
from taskzoo.tasks.diffusion.process import Level, NoiseProcess
from taskzoo.tasks.diffusion.sampling import SeededNoise

#: For `loss`, each image is noised once in each of this many equally likely parts of training's draws.
VALIDATION_DRAWS = 4
#: For `image_error`, the noise is this many times the signal, whatever the process.
COMPARED_SIGMAS = (0.25, 0.5, 1.0, 2.0)

#: From noisy images and their level to an estimate of the level's target.
Answer = Callable[[Tensor, Level], Tensor]
#: From an output, its target and their level to the terms of the training loss.
Terms = Callable[[Tensor, Tensor, Level], dict[str, Tensor]]


class Denoising(NamedTuple):
    #: B each. `loss` is the mean squared error in the noise, and `image_error` the one in the image.
    scores: dict[str, Tensor]
    terms: dict[str, Tensor] | None = None  # the training loss on the draws of `loss`; the baseline has none
    #: Where a distance was asked for: batches of samples in -1..1, each with its seeds.
    generated: Sequence[tuple[Tensor, Sequence[int]]] = ()
    drawn: Ensemble | None = None  # for an image condition


def score(
    answer: Answer, process: NoiseProcess, batch: DiffusionBatch, clean: Tensor, terms: Terms | None = None
) -> Denoising:
    """Score `answer` on `clean`, which are the batch's images or their latents."""
    seeds = [derive_seed(seed, "score") for seed in batch.seed.tolist()]
    fresh_noise = SeededNoise(seeds, clean.shape[1:], clean.device)

    def attempt(level: Level) -> tuple[Tensor, Tensor, Level]:
        noise = fresh_noise()
        return answer(level.add_noise(clean, noise), level), level.target(clean, noise), level

    fractions = ((part + batch.time) / VALIDATION_DRAWS for part in range(VALIDATION_DRAWS))
    drawn = [attempt(process.training_level(fraction)) for fraction in fractions]
    fixed = [attempt(process.level(process.position_of(sigma))) for sigma in COMPARED_SIGMAS]
    scores = {
        "loss": _mean([squared_error(output, target, at.noise_gain) for output, target, at in drawn]),
        "image_error": _mean([squared_error(output, target, at.image_gain) for output, target, at in fixed]),
    }
    if terms is None:
        return Denoising(scores)
    by_draw = [terms(*each) for each in drawn]
    return Denoising(scores, {name: _mean([each[name] for each in by_draw]) for name in by_draw[0]})


def squared_error(output: Tensor, target: Tensor, weight: Tensor | float = 1.0) -> Tensor:
    """Return each image's mean squared error, times its weight."""
    return ((output - target).square().mean((1, 2, 3), keepdim=True) * weight).flatten()


def _mean(values: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(values)).mean(0)
