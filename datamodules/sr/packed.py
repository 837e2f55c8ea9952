"""Training samples as they leave the loader: in their files' depth, and before any real-world damage."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from taskzoo.core.data.packed import to_unit
from taskzoo.datamodules.pairs.crops import Crop
from taskzoo.datamodules.pairs.degradations import as_floats
from taskzoo.datamodules.pairs.ranges import Ranges
from taskzoo.datamodules.pairs.real_world import batched, single
from taskzoo.datamodules.pairs.real_world.canvases import Canvases, upload
from taskzoo.datamodules.pairs.real_world.drawing import Damage
from taskzoo.datamodules.sr.batch import PairBatch, pair_batch
from taskzoo.io.images import Pixels


class PackedPair(NamedTuple):
    """A `PairBatch` whose images may be integers."""

    name: Any
    seed: Any
    low: Tensor
    high: Tensor
    sharpened: Tensor | None = None

    def unpack(self) -> PairBatch:
        images = (self.low, self.high, self.sharpened)
        return pair_batch(self.name, self.seed, *(to_unit(each) for each in images if each is not None))


@dataclass(frozen=True)
class PhotoPlan:
    """What is to be done to one photo. The first three fields are the same throughout a batch."""

    ranges: Ranges
    scale: int
    sharpen: bool
    damage: Damage
    crop: Crop


class PackedPhoto(NamedTuple):
    """The surroundings of a training crop, which the device sharpens, damages and cuts."""

    name: Any
    seed: Any
    canvas: Tensor  # N x side x side x C. A smaller photo lies in the top left corner
    plan: Any  # N of `PhotoPlan`, which stay on the host

    def unpack(self) -> PairBatch:
        # Most of a batch's canvases is padding, which costs a CPU more than batching gains.
        make = pairs_at_once if self.canvas.is_cuda else pairs_one_by_one
        return pair_batch(self.name, self.seed, *make(self.canvas, self.plan))


def on_canvas(photo: Pixels, side: int) -> Tensor:
    canvas = np.zeros((side, side, photo.shape[2]), photo.dtype)
    canvas[: photo.shape[0], : photo.shape[1]] = photo
    return torch.from_numpy(canvas)


def pairs_one_by_one(canvases: Tensor, plans: Sequence[PhotoPlan]) -> list[Tensor]:
    """Return the low, the high and perhaps the sharpened crops, each N x C x H x W in 0..1 on the CPU."""
    samples = []
    for canvas, plan in zip(canvases.cpu().numpy(), plans, strict=True):
        height, width = plan.damage.size
        high = canvas[:height, :width]
        target = single.sharpened(as_floats(high)) if plan.sharpen else as_floats(high)
        images = [single.damaged(target, plan.damage), high]
        samples.append(plan.crop.planes([*images, target] if plan.sharpen else images))
    return [to_unit(torch.from_numpy(np.stack(side))) for side in zip(*samples, strict=True)]


def pairs_at_once(canvases: Tensor, plans: Sequence[PhotoPlan]) -> list[Tensor]:
    """As `pairs_one_by_one`, on the canvases' device."""
    common = plans[0]
    damages = [plan.damage for plan in plans]
    sizes = upload([damage.size for damage in damages], np.int64, canvases.device)
    high = Canvases(to_unit(canvases), sizes[..., None])
    target = batched.sharpened(high) if common.sharpen else high
    low = batched.damaged(target, damages, common.ranges, common.scale)
    in_low, in_high = _places_of_crops(low, plans, 1), _places_of_crops(high.pixels, plans, common.scale)
    crops = [low.take(in_low), high.pixels.take(in_high)]
    return [*crops, target.pixels.take(in_high)] if common.sharpen else crops


def _places_of_crops(canvases: Tensor, plans: Sequence[PhotoPlan], zoom: int) -> Tensor:
    """Return N x C x H x W indices into flattened canvases, which are `zoom` times as large as the low ones."""
    _, side, _, channels = canvases.shape
    starts, downs, acrosses = [], [], []
    for index, plan in enumerate(plans):
        height, width = (length * zoom for length in plan.damage.finish.resize.size)
        # Cropping a picture of its own indices says where each pixel comes from. Two edges tell the rest.
        places = plan.crop.placed(_indices(side)[:height, :width], zoom)[..., 0]
        starts.append(np.add(plan.crop.colours, index * side * side * channels))
        downs.append(places[:, 0] * channels)
        acrosses.append((places[0] - places[0, 0]) * channels)
    start, down, across = (upload(each, np.int64, canvases.device) for each in (starts, downs, acrosses))
    return start[:, :, None, None] + down[:, None, :, None] + across[:, None, None, :]


@functools.lru_cache(maxsize=2)
def _indices(side: int) -> Pixels:
    return np.arange(side * side).reshape(side, side, 1)
