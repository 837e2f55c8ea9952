"""The Unity heatmap losses."""

from collections.abc import Collection

from torch import Tensor


def heatmap_losses(
    names: Collection[str], heatmaps: Tensor, targets: Tensor, known: Tensor, weights: Tensor
) -> dict[str, Tensor]:
    """Return `clamp`, `sum` or both at one stride, for each sample.

    `heatmaps` is N x K x h x w in 0..1 and `targets` the same in uint8. Channels where `known` (N x K) is
    false count as zeros in the mean. Only `sum` reads `weights` (N x 1 x h x w), the greatest of each cell.
    """
    squared = heatmaps.float().sub(targets, alpha=1 / 255).square()
    losses = {}
    if "clamp" in names:
        losses["clamp"] = (squared.mean((2, 3)) * known).mean(1)
    if "sum" in names:
        losses["sum"] = ((squared * weights).mean((2, 3)) * known).mean(1)
    return losses
