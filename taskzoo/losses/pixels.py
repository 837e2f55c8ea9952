"""Losses between two images, pixel by pixel."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional


def charbonnier(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean absolute error, rounded off below 0.001."""
    return ((prediction - target).square() + 1e-6).sqrt().mean()


PIXEL_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "l1": functional.l1_loss,
    "charbonnier": charbonnier,
    "mse": functional.mse_loss,
}
