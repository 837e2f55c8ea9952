"""The best denoiser that sees one pixel at a time and is linear in it."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from taskzoo.tasks.diffusion.process import Level


def fit_pixel_statistics(batches: Iterable[Tensor]) -> dict[str, Tensor]:
    """Return the mean and variance of each pixel over batches of images."""
    count = 0
    sums: dict[int, Tensor] = {}
    for images in batches:
        count += len(images)
        for power in (1, 2):
            sums[power] = (images.double() ** power).sum(0) + sums.get(power, 0)
    mean = sums[1] / count
    return {"mean": mean.float(), "variance": (sums[2] / count - mean**2).clamp(min=0).float()}


def linear_answer(statistics: Mapping[str, Tensor], noisy: Tensor, level: Level) -> Tensor:
    """Return the least-squares estimate of the level's target."""
    mean, variance = (statistics[name].to(noisy.device) for name in ("mean", "variance"))
    surprise = (noisy - level.a * mean) / (level.a**2 * variance + level.b**2)
    return level.target(mean + level.a * variance * surprise, level.b * surprise)
