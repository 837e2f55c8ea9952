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


class UpscaleBatch(NamedTuple):
    """An image to enlarge, with what its output must keep."""

    name: Any
    seed: Any
    low: Tensor  # N x (1 or 3, as in the file) x H x W, 0..1
    alpha: Tensor  # N x 1 x H x W, 0..1; N x 0 x H x W for files without alpha
    depth: Tensor  # N x 0. Its dtype is the files' own, which keeps other depths out of the batch
    suffix: Any  # N suffixes of the files to write
    appearance: Any = None  # N profiles and resolutions of those files, as `Appearance`


class VideoBatch(NamedTuple):
    """Videos to enlarge. The task decodes them as it goes."""

    name: Any
    seed: Any
    file: Any  # N paths
