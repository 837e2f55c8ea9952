"""What the super-resolution DataModule gives its task."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from taskzoo.datamodules.pairs.levels import levels_of
from taskzoo.datamodules.pairs.pairing import Pair
from taskzoo.io.images import Normalise, probe_image
from taskzoo.io.images.pixels import white
from taskzoo.io.images.stacks import probe_stack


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


class CountedBatch(NamedTuple):
    """What deep or noisy data is validated as, so that its scores can be in its own counts."""

    name: Any
    seed: Any
    low: Tensor  # about 0..1
    high: Any  # on the same scale; None for noisy images without clean ones
    span: Any  # N: how many of the truth's counts lie between 0 and 1
    #: N x 2: the darkest and brightest value of the truth's file. None if that keeps its type's range.
    extent: Tensor | None
    sharpened: Tensor | None = None


PairBatch = SuperResolutionBatch | SharpenedBatch | CountedBatch


def pair_batch(name: Any, seed: Any, low: Tensor, high: Tensor, sharpened: Tensor | None = None) -> PairBatch:
    if sharpened is None:
        return SuperResolutionBatch(name, seed, low, high)
    return SharpenedBatch(name, seed, low, high, sharpened)


def counted_batch(
    item: Pair, seed: int, normalise: Normalise, low: Tensor, high: Tensor, sharpened: Tensor | None = None
) -> CountedBatch:
    """Add to a validation sample what it takes to score it in its own counts."""
    if levels := levels_of(item, normalise):
        return CountedBatch(
            item.name, seed, low, high, levels.high.span, torch.tensor(levels.extent), sharpened
        )
    stack = probe_stack(item.files[0])
    dtype = (stack.plane if stack else probe_image(item.files[0])).dtype
    return CountedBatch(item.name, seed, low, high, float(white(dtype)), None, sharpened)


class UpscaleBatch(NamedTuple):
    """An image, a stack's plane or a video's frame to enlarge, with what its output must keep."""

    name: Any
    seed: Any
    low: Tensor  # N x (1 or 3) x H x W as in the file: uint8, uint16 or float32. Any neighbours follow
    alpha: Tensor | None  # N x 1 x H x W, of the same type
    file: Any  # N paths
    appearance: Any = None  # N profiles and resolutions of the outputs, as `Appearance`; None for frames
    #: N x 2: the count that stands for 0, and how many more make 1. None is the type's range.
    levels: Tensor | None = None

    def normalised(self) -> Tensor:
        """Return `low` on the network's scale. Integers without levels stay, to be converted tile by tile."""
        if self.levels is None:
            return self.low
        black, span = self.levels[..., None, None, None].unbind(1)
        return (self.low.float() - black) / span

    def in_counts(self, image: Tensor) -> Tensor:
        """Return the network's N outputs as `low` would hold them."""
        depth = self.low.dtype
        if self.levels is None:
            return in_depth(image, depth)
        black, span = self.levels[..., None, None, None].unbind(1)
        counts = image.float() * span + black
        return (
            counts if depth.is_floating_point else counts.clamp_(0, torch.iinfo(depth).max).round_().to(depth)
        )


def in_depth(image: Tensor, depth: torch.dtype) -> Tensor:
    """Return an image in 0..1 over the whole range of `depth`."""
    image = image.float().clamp(0, 1)
    return image if depth.is_floating_point else image.mul_(torch.iinfo(depth).max).round_().to(depth)
