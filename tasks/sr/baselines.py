"""Enlargements without a network that beat bicubic: one for clean inputs, and two for damaged ones."""

import math
from collections.abc import Callable, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from taskzoo.core import bicubic
from taskzoo.io.images import Pixels

PROJECTIONS = 3
#: The bilateral filter's window and spread in pixels, and its spreads in levels of 255.
WINDOW = 7
SPREAD = 1.5
STRENGTHS = (5, 10, 20, 40, 80, 160)
#: The Gaussian blur's deviations, in pixels.
SIGMAS = (0.1, 0.4, 0.5, 0.6, 0.7, 0.85, 1, 1.2, 1.4, 1.7, 2, 2.5, 3, 4, 6)


def back_projected(low: Tensor, scale: int) -> Tensor:
    """Correct the bicubic enlargement until reducing it gives `low` again (Irani and Peleg 1991)."""
    high = bicubic.resize(low, scale)
    for _ in range(PROJECTIONS):
        high += bicubic.resize(low - bicubic.resize(high, 1 / scale), scale)
    return high


def filtered(low: Tensor, high: Tensor, scale: int) -> Tensor:
    def bilateral(image: Pixels, strength: float) -> Pixels:
        return cv2.bilateralFilter(image, WINDOW, strength / 255, SPREAD)

    return _tuned(bilateral, STRENGTHS, low, high, scale)


def blurred(low: Tensor, high: Tensor, scale: int) -> Tensor:
    return _tuned(lambda image, sigma: cv2.GaussianBlur(image, (0, 0), sigma), SIGMAS, low, high, scale)


def blurred_blind(noisy: Tensor) -> Tensor:
    """Guess each pixel by a Gaussian blur that leaves it out. Each plane gets the width that guesses it best."""

    def guess(plane: Pixels, sigma: float) -> Pixels:
        taps = cv2.getGaussianKernel(2 * math.ceil(3 * sigma) + 1, sigma)
        kernel = np.outer(taps, taps)
        kernel[len(taps) // 2, len(taps) // 2] = 0
        # A mirrored border would show a pixel to itself.
        total, weight = (
            cv2.filter2D(each, -1, kernel, borderType=cv2.BORDER_CONSTANT)
            for each in (plane, np.ones_like(plane))
        )
        return np.asarray(total / weight.clip(1e-12))

    best = [
        min((guess(plane, sigma) for sigma in SIGMAS[1:]), key=lambda each: np.square(each - plane).mean())
        for plane in noisy.flatten(0, 1).float().cpu().contiguous().numpy()
    ]
    return torch.from_numpy(np.stack(best)).view(noisy.shape).to(noisy)


def _tuned(
    smooth: Callable[[Pixels, float], Pixels],
    strengths: Sequence[float],
    low: Tensor,
    high: Tensor,
    scale: int,
) -> Tensor:
    """Enlarge each image after a filter.

    Its strength is the one that comes closest to the reduced truth, as someone who tuned it by eye would try to.
    So it suits any damage, and the comparison can only favour the baseline.
    """
    lows, truths = (
        images.float().permute(0, 2, 3, 1).cpu().contiguous().numpy()
        for images in (low, bicubic.resize(high, 1 / scale))
    )
    best = []
    for image, truth in zip(lows, truths, strict=True):
        tries = (smooth(image, each) for each in strengths)
        best.append(min(map(np.atleast_3d, tries), key=lambda each: np.square(each - truth).mean()))
    return bicubic.resize(torch.from_numpy(np.stack(best)).permute(0, 3, 1, 2).to(low), scale)
