"""Per-image fidelity scores."""

import torch
from torch import Tensor

from taskzoo.core.scoring import SampleMean

__all__ = ["SampleMean", "crps", "psnr", "ssim"]  # users' tasks import `SampleMean` from here

SSIM_WINDOW = 11
SSIM_SIGMA = 1.5


def psnr(first: Tensor, second: Tensor, peak: float = 1.0) -> Tensor:
    """Return each NCHW image's PSNR in dB. Equal images give 100, which keeps a set's mean finite."""
    error = (first.double() - second.double()).square().flatten(1).mean(1)
    return -10 * torch.log10((error / peak**2).clamp(min=1e-10))


def ssim(first: Tensor, second: Tensor, peak: float = 1.0) -> Tensor:
    """Return each NCHW image's SSIM (Wang et al. 2004), over the positions where the window fits.

    Along a side shorter than the window, the window shrinks to that side.
    """
    first, second = first.double(), second.double()
    mean1, mean2 = _local_mean(first), _local_mean(second)
    product, squares = mean1 * mean2, mean1.square() + mean2.square()
    covariance = _local_mean(first * second) - product
    variances = _local_mean(first.square() + second.square()) - squares
    c1, c2 = (0.01 * peak) ** 2, (0.03 * peak) ** 2
    similarity = (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))
    return similarity.flatten(1).mean(1)


def crps(samples: Tensor, truth: Tensor) -> Tensor:
    """Return each NCHW image's continuous ranked probability score, given N x K x C x H x W samples for it.

    This is the fair estimate (Ferro 2014), whose expectation does not depend on K. For one sample it is the mean
    absolute error.
    """
    count = samples.shape[1]
    errors = (samples.double() - truth[:, None]).flatten(2)
    # Sorted, the sum of all gaps between samples is a weighted sum of the samples.
    ranks = torch.arange(1 - count, count, 2, device=samples.device)
    gaps = (errors.sort(1).values.mean(2) * ranks).sum(1) / max(1, count * (count - 1))
    return errors.abs().mean((1, 2)) - gaps


def _local_mean(image: Tensor) -> Tensor:
    # Shifted sums: a float64 convolution would unfold the image to 11 times its size.
    for axis in (-2, -1):
        size = min(SSIM_WINDOW, image.shape[axis])
        offsets = torch.arange(size, dtype=torch.float64) - (size - 1) / 2
        taps = torch.softmax(-offsets.square() / (2 * SSIM_SIGMA**2), 0).tolist()
        length = image.shape[axis] - size + 1
        total = image.narrow(axis, 0, length) * taps[0]
        for shift in range(1, size):
            total.add_(image.narrow(axis, shift, length), alpha=taps[shift])
        image = total
    return image
