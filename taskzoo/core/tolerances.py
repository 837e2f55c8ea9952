"""How far a faster way of predicting may move a task's results."""

from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import torch
from torch import Tensor


class Limited(NamedTuple):
    """Results, none of which may move further than `limit`."""

    values: Tensor
    limit: float
    unit: str
    #: Which values count, if some are arbitrary, as is the place of a point that was not found.
    counts: Tensor | None = None

    @classmethod
    def image(cls, image: Tensor) -> Self:
        """Limit an image in 0..1 to half a grey level of 8 bits."""
        return cls(image.float().clamp(0, 1) * 255, 0.5, "grey levels")

    @classmethod
    def positions(cls, pixels: Tensor, counts: Tensor | None = None) -> Self:
        """Limit the coordinates of points or of flow to a twentieth of a pixel."""
        return cls(pixels, 0.05, "px", counts)

    def distance(self, other: "Limited") -> float:
        """Return the largest difference. One that is NaN counts as infinite."""
        difference = (self.values.float() - other.values.float()).abs().nan_to_num(torch.inf, torch.inf)
        counted = difference if self.counts is None else difference.where(self.counts, 0)
        return float(counted.max()) if counted.numel() else 0.0


@runtime_checkable
class StatesLimits(Protocol):
    """A task whose `predict` command may choose half precision, fused kernels and compiling by itself."""

    def limited_results(self, batch: Any) -> list[Limited]:
        """Compute what `infer` does, and return it before any rounding."""
