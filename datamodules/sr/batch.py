"""What the super-resolution DataModule gives its task."""

from typing import Any, NamedTuple

from torch import Tensor


class SuperResolutionBatch(NamedTuple):
    name: Any  # N strings
    seed: Any  # N integers
    low: Tensor  # N x C x H x W, 0..1. Added noise may reach beyond
    high: Tensor  # N x C x (scale H) x (scale W), 0..1


class SharpenedBatch(NamedTuple):
    """A `SuperResolutionBatch` under `data.sharpen`. Scores and the discriminator still take `high`."""

    name: Any
    seed: Any
    low: Tensor
    high: Tensor
    sharpened: Tensor  # like `high`: what the other losses compare with


PairBatch = SuperResolutionBatch | SharpenedBatch


def pair_batch(name: Any, seed: Any, *images: Tensor) -> PairBatch:
    """Take the low, the high and, if there is one, the sharpened side."""
    return (SharpenedBatch if images[2:] else SuperResolutionBatch)(name, seed, *images)


class UpscaleBatch(NamedTuple):
    """An image or a video's frame to enlarge, with what its output must keep."""

    name: Any
    seed: Any
    low: Tensor  # N x (1 or 3) x H x W as in the file: uint8, uint16, or float32 in 0..1
    alpha: Tensor | None  # N x 1 x H x W, of the same type
    file: Any  # N paths
    appearance: Any = None  # N profiles and resolutions of the outputs, as `Appearance`; None for frames
