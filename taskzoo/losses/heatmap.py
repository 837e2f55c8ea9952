"""Losses between heatmaps and their targets."""

from collections.abc import Collection

import torch
from torch import Tensor

TERMS = ("clamp", "sum", "kl")
#: How much a map's total counts in `kl`, beside its shape.
TOTAL_WEIGHT = 0.2
#: Added to both totals, so that a keypoint that is absent has a finite logarithm to aim for.
LEAST_TOTAL = 0.1
TINY = 1e-20


def heatmap_losses(
    names: Collection[str], heatmaps: Tensor, targets: Tensor, known: Tensor, weights: Tensor
) -> dict[str, Tensor]:
    """Return those of `TERMS` that `names` lists, at one stride and for each sample.

    `heatmaps` is N x K x h x w in 0..1 and `targets` the same in uint8. Channels where `known` (N x K) is
    false count as zeros in the mean. Only `sum` reads `weights` (N x 1 x h x w), the greatest of each cell.
    """
    losses = {}
    if "clamp" in names or "sum" in names:
        squared = heatmaps.float().sub(targets, alpha=1 / 255).square()
    if "clamp" in names:
        losses["clamp"] = (squared.mean((2, 3)) * known).mean(1)
    if "sum" in names:
        losses["sum"] = ((squared * weights).mean((2, 3)) * known).mean(1)
    if "kl" in names:
        losses["kl"] = (_divergence(heatmaps.float(), targets / 255) * known).mean(1)
    return losses


def _divergence(heatmaps: Tensor, targets: Tensor) -> Tensor:
    """Return N x K: the Kullback-Leibler divergence of the maps as distributions, and the gap between their totals.

    The first is the cross-entropy of a softmax, less its least value. Unlike a squared error it pulls as hard on a
    map that is still empty. The second makes a peak's height a confidence, and teaches that a keypoint is absent.
    """
    heatmaps = heatmaps.flatten(2) + TINY
    targets = targets.flatten(2)
    total = heatmaps.sum(2, keepdim=True)
    wanted_total = targets.sum(2, keepdim=True)
    shares = targets / wanted_total.clamp(min=TINY)
    shape = (torch.xlogy(shares, shares) - shares * (heatmaps.log() - total.log())).sum(2)
    gap = ((total + LEAST_TOTAL) / (wanted_total + LEAST_TOTAL)).log()[..., 0]
    return shape + TOTAL_WEIGHT * torch.nn.functional.smooth_l1_loss(
        gap, torch.zeros_like(gap), reduction="none"
    )
