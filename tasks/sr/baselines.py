"""Enlargements without a network that beat bicubic: one for clean inputs, and one for damaged ones."""

import cv2
import numpy as np
import torch
from torch import Tensor

from taskzoo.core import bicubic

PROJECTIONS = 3
#: The bilateral filter's window and spread in pixels, and its spreads in levels of 255.
WINDOW = 7
SPREAD = 1.5
STRENGTHS = (5, 10, 20, 40, 80, 160)


def back_projected(low: Tensor, scale: int) -> Tensor:
    """Correct the bicubic enlargement until reducing it gives `low` again (Irani and Peleg 1991)."""
    high = bicubic.resize(low, scale)
    for _ in range(PROJECTIONS):
        high += bicubic.resize(low - bicubic.resize(high, 1 / scale), scale)
    return high


def filtered(low: Tensor, high: Tensor, scale: int) -> Tensor:
    """Enlarge each image after a bilateral filter.

    Its strength is the one that comes closest to the reduced truth, as someone who tuned it by eye would try to.
    So it suits any damage, and errs only against the model.
    """
    lows, truths = (
        images.float().permute(0, 2, 3, 1).cpu().contiguous().numpy()
        for images in (low, bicubic.resize(high, 1 / scale))
    )
    best = []
    for image, truth in zip(lows, truths, strict=True):
        tries = (cv2.bilateralFilter(image, WINDOW, each / 255, SPREAD) for each in STRENGTHS)
        best.append(min(map(np.atleast_3d, tries), key=lambda each: np.square(each - truth).mean()))
    return bicubic.resize(torch.from_numpy(np.stack(best)).permute(0, 3, 1, 2).to(low), scale)
