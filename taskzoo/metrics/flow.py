"""Flow metrics over pixels whose truth is known. Flows are N x 2 x H x W, and `valid` is N x H x W."""

import torch
from torch import Tensor
from torchmetrics import Metric

from taskzoo.models.warping import destinations, sample

THRESHOLDS = (1, 3, 5)
#: `fl` is a percentage, as KITTI reports it. The others are shares from 0 to 1.
RATES = ("fl", *(f"within_{pixels}px" for pixels in THRESHOLDS))


def error_sums(flow: Tensor, truth: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return each sample's sums of the end-point error and of `RATES`, and its count of known pixels."""
    known = valid & truth.isfinite().all(1)
    error = torch.hypot(*(flow - truth).unbind(1))
    length = torch.hypot(*truth.unbind(1))
    # Written so that a NaN prediction is an outlier.
    outlier = ~((error <= 3) | (error <= 0.05 * length))
    values = [error, 100.0 * outlier, *(error < pixels for pixels in THRESHOLDS)]
    return torch.stack([_sum(value, known) for value in values], 1), _sum(known, known)


def wind_sums(flow: Tensor, truth: Tensor, valid: Tensor, wind_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return each sample's sum of squared wind differences and its count. `wind_scale` is m/s per pixel."""
    known = valid & truth.isfinite().all(1)
    return _sum(((flow - truth) * wind_scale).square().sum(1), known), _sum(known, known)


def photometric_error(flow: Tensor, first: Tensor, second: Tensor, observed: Tensor) -> Tensor:
    """Return each sample's mean absolute difference between `first` and `second` as warped by the flow.

    Flow that leaves the frame reads its edge, so that no pixel escapes being scored.
    """
    height, width = flow.shape[2:]
    x, y = destinations(flow).unbind(1)
    warped = sample(second, torch.stack([x.clamp(0, width - 1), y.clamp(0, height - 1)], 1))
    return _sum((warped - first).abs().mean(1), observed) / _sum(observed, observed).clamp(min=1)


def _sum(values: Tensor, known: Tensor) -> Tensor:
    return torch.where(known, values, 0).sum((1, 2), dtype=torch.float64)


class FlowErrors(Metric):
    """`epe` and `RATES`, pooled over pixels. In `epe`, `per_image` samples weigh equally, as on KITTI."""

    full_state_update = False
    sums: Tensor
    weights: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("sums", "weights"):
            self.add_state(name, torch.zeros(1 + len(RATES), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, flow: Tensor, truth: Tensor, valid: Tensor, per_image: Tensor) -> None:
        sums, counts = error_sums(flow, truth, valid)
        scale = torch.ones_like(sums)
        scale[:, 0] = torch.where(per_image, 1 / counts.clamp(min=1), 1)
        self.sums += (scale * sums).sum(0)
        self.weights += (scale * counts[:, None]).sum(0)

    def compute(self) -> dict[str, Tensor]:
        return dict(zip(("epe", *RATES), self.sums / self.weights, strict=True))


class WindError(Metric):
    """The root mean square vector difference in m/s, pooled over pixels."""

    full_state_update = False
    squares: Tensor
    pixels: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("squares", "pixels"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, flow: Tensor, truth: Tensor, valid: Tensor, wind_scale: Tensor) -> None:
        squares, counts = wind_sums(flow, truth, valid, wind_scale)
        self.squares += squares.sum()
        self.pixels += counts.sum()

    def compute(self) -> Tensor:
        return (self.squares / self.pixels).sqrt()
