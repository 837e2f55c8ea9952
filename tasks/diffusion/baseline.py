"""Denoisers without a network. Each is the best one for a normal distribution fitted to the training images."""

import math
from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor

from taskzoo.tasks.diffusion.process import Level
from taskzoo.tasks.diffusion.scores import Answer

PER_PIXEL = "per-pixel linear"
#: This many of the lowest frequencies get a full covariance. Higher ones are nearly independent in photos.
MOST_COARSE = 192
#: The classes' covariances are kept only if they have at most this many numbers, as every checkpoint holds them.
MOST_CLASS_NUMBERS = 2**20

Statistics = Mapping[str, Tensor]


def fit_statistics(batches: Iterable[tuple[Tensor, Tensor]], class_count: int) -> dict[str, Tensor]:
    """Return what `answers` needs, from batches of images and their labels.

    The coarse frequencies have one distribution for all images, and after it one for each class.
    """
    pixels, frequencies = _Moments(), _Moments()
    coarse_parts, label_parts = [], []
    for images, labels in batches:
        spectra = _dct(images.double())
        pixels.add(images)
        frequencies.add(spectra)
        coarse_parts.append(_coarse(spectra).flatten(1).cpu().clone())
        label_parts.append(labels.cpu())
    coarse, labels = torch.cat(coarse_parts), torch.cat(label_parts)
    normals = [_fit_normal(coarse, coarse.mean(0), coarse.var(0, correction=0).diag())]
    if class_count * coarse.shape[1] ** 2 <= MOST_CLASS_NUMBERS:
        normals += [_fit_normal(coarse[labels == label], *normals[0]) for label in range(class_count)]
    means, covariances = map(torch.stack, zip(*normals, strict=True))
    variances, axes = torch.linalg.eigh(covariances)
    statistics = {
        "mean": pixels.mean,
        "variance": pixels.variance,
        "frequency_variance": frequencies.variance,
        "coarse_mean": means,
        "coarse_variance": variances.clamp(min=0),
        "coarse_axes": axes,
    }
    return {name: each.float().cpu().contiguous() for name, each in statistics.items()}


def are_whole(statistics: Statistics, shape: tuple[int, int, int], class_count: int) -> bool:
    """Whether saved statistics serve every baseline, for this shape and these classes."""
    return (
        "coarse_axes" in statistics
        and statistics["mean"].shape == shape
        and len(statistics["coarse_axes"]) in (1, 1 + class_count)
    )


def answers(statistics: Statistics, labels: Tensor | None, device: torch.device) -> dict[str, Answer]:
    """Return each denoiser by its name, for a batch with these labels."""
    statistics = {name: each.to(device) for name, each in statistics.items()}
    found: dict[str, Answer] = {PER_PIXEL: partial(linear_answer, statistics)}
    if "coarse_axes" in statistics:
        found["linear"] = partial(wiener_answer, statistics, torch.zeros(1, dtype=torch.long, device=device))
        if labels is not None and len(statistics["coarse_axes"]) > 1:
            found["linear by class"] = partial(wiener_answer, statistics, labels + 1)
    return found


def linear_answer(statistics: Statistics, noisy: Tensor, level: Level) -> Tensor:
    """Return the least-squares estimate of the level's target from each single pixel."""
    return level.target(*_split(noisy, statistics["mean"], statistics["variance"], level))


def wiener_answer(statistics: Statistics, groups: Tensor, noisy: Tensor, level: Level) -> Tensor:
    """Estimate the target from the whole image. `groups` picks the distribution of each image's coarse frequencies."""
    spectra = _dct(noisy)
    target = level.target(*_split(spectra, _dct(statistics["mean"]), statistics["frequency_variance"], level))
    # Along the covariance's own axes, the coarse frequencies are independent too.
    axes = statistics["coarse_axes"][groups]
    turned = _coarse(spectra).flatten(1)[:, None] @ axes
    mean = statistics["coarse_mean"][groups, None] @ axes
    variance = statistics["coarse_variance"][groups, None]
    estimate = level.target(*_split(turned[:, None], mean[:, None], variance[:, None], level))[:, 0]
    _coarse(target).copy_((estimate @ axes.mT).view_as(_coarse(target)))
    return _dct(target, inverse=True)


def _split(noisy: Tensor, mean: Tensor, variance: Tensor, level: Level) -> tuple[Tensor, Tensor]:
    """Return the likeliest signal and noise in independent normal values."""
    surprise = (noisy - level.a * mean) / (level.a**2 * variance + level.b**2)
    return mean + level.a * variance * surprise, level.b * surprise


class _Moments:
    def __init__(self) -> None:
        self.count = 0
        self.sums = [torch.zeros(()), torch.zeros(())]

    def add(self, values: Tensor) -> None:
        self.count += len(values)
        self.sums = [total + (values.double() ** power).sum(0) for power, total in enumerate(self.sums, 1)]

    @property
    def mean(self) -> Tensor:
        return self.sums[0] / self.count

    @property
    def variance(self) -> Tensor:
        return (self.sums[1] / self.count - self.mean**2).clamp(min=0)


def _fit_normal(rows: Tensor, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and covariance of `rows`. The fewer they are, the nearer it stays to the given ones."""
    mean = (rows.sum(0) + mean) / (len(rows) + 1)
    weight = len(mean) / 2
    return mean, ((rows - mean).T @ (rows - mean) + weight * covariance) / (len(rows) + weight)


def _coarse(spectra: Tensor) -> Tensor:
    side = max(1, math.isqrt(MOST_COARSE // spectra.shape[1]))
    return spectra[:, :MOST_COARSE, :side, :side]


def _dct(images: Tensor, inverse: bool = False) -> Tensor:
    """The orthonormal cosine transform of the last three axes. Across colours, it parts brightness from hue."""
    for axis in (-3, -2, -1):
        length = images.shape[axis]
        steps = torch.arange(length, dtype=torch.float64, device=images.device)
        basis = torch.cos(math.pi / length * (steps[:, None] + 0.5) * steps)
        basis = (basis / basis.norm(dim=0)).to(images.dtype)
        images = (images.movedim(axis, -1) @ (basis.T if inverse else basis)).movedim(-1, axis)
    return images
