"""Turns an item of any kind into tensors."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from taskzoo.core.seeds import derive_seed
from taskzoo.datamodules.flow import demo, particles, photos
from taskzoo.datamodules.flow.augment import Augmentation, Random, Size
from taskzoo.datamodules.flow.batch import DRAWN, FlowBatch, FlowInput, FlowItem, Pair
from taskzoo.datamodules.flow.netcdf.series import Window, WindReader
from taskzoo.datamodules.flow.packed import PackedCrop, PackedFrames, pack_crop
from taskzoo.datamodules.flow.pictures import longest
from taskzoo.io.images import Pixels, image_facts, to_tensor


@dataclass(frozen=True)
class SampleReader:
    channels: int
    crop: Size
    winds: WindReader

    def whole(self, item: FlowItem, seed: int) -> FlowBatch:
        """Return a sample for scoring."""
        if item.format in DRAWN:
            size = (2 * self.crop[0], 2 * self.crop[1])
            return self._drawn(item, seed, size, Random(derive_seed(item.name) % 2**32))
        if not isinstance(item, Window):
            return self._sample(item, seed, photos.read_pair(item, self.channels))
        sample = self._sample(item, seed, self.winds.pair(item))
        observed = None if self.winds.needs_truth else torch.from_numpy(self.winds.observed(item))
        return sample._replace(wind_scale=torch.from_numpy(self.winds.wind_scale(item)), observed=observed)

    def crop_of(self, item: FlowItem, seed: int, augmentation: Augmentation) -> FlowBatch | PackedCrop:
        """Return a sample for training."""
        random = Random(seed % 2**32)
        if item.format in DRAWN:
            return self._drawn(item, seed, self.crop, random)
        is_unsupervised = not self.winds.needs_truth
        if isinstance(item, Window):
            start = random.randint(len(item.frames) - 1)
            pair = self.winds.pair(item, start)
            observed = self.winds.observed(item, start) if is_unsupervised else None
        else:
            pair = photos.read_pair(item, self.channels, keep=True)
            observed = np.ones(pair.flow.shape[:2], bool) if is_unsupervised else None
        crop = augmentation.draw(pair.first.shape, self.crop, random, is_photo=not isinstance(item, Window))
        return pack_crop(item, seed, pair, observed, crop, self.crop, self.channels)

    def frames(self, item: FlowItem, seed: int, frame_step: int) -> FlowInput | PackedFrames:
        """Return a sample for `predict`."""
        if not isinstance(item, Window):
            frames = photos.read_frames(item, self.channels, frame_step)
            return PackedFrames(
                item.name, seed, *(np.require(each, requirements=("C", "W")) for each in frames)
            )
        images, missing = self.winds.unlabelled(item)
        first, second = (self._tensor(image[..., None]) for image in images)
        scale = torch.from_numpy(self.winds.wind_scale(item))
        return FlowInput(
            item.name, seed, first, second, scale, torch.from_numpy(missing), item.frames[0], item.seconds()
        )

    def _drawn(self, item: FlowItem, seed: int, size: Size, random: Random) -> FlowBatch:
        if item.format == "particles":
            return self._sample(item, seed, particles.make_pair(size, random))
        return self._sample(item, seed, demo.make_pair(item, size, self.channels, random))

    def _sample(self, item: FlowItem, seed: int, pair: Pair) -> FlowBatch:
        flow = np.array(pair.flow.transpose(2, 0, 1), order="C")
        valid = np.isfinite(flow[0]) & np.isfinite(flow[1])
        np.copyto(flow, 0, where=~valid)
        return FlowBatch(
            item.name,
            seed,
            self._tensor(pair.first),
            self._tensor(pair.second),
            flow=torch.from_numpy(flow),
            valid=torch.from_numpy(valid),
            wind_scale=None,
            per_image=torch.tensor(item.format == "kitti"),
        )

    def _tensor(self, image: Pixels) -> Tensor:
        return to_tensor(image).expand(self.channels, -1, -1)


def facts_of(item: FlowItem, sample: FlowBatch) -> Iterator[tuple[str, str]]:
    """Yield what `check` counts of a whole sample."""
    height, width = sample.valid.shape
    yield "layout", item.format
    yield "known flow", f"{10 * round(10 * float(sample.valid.float().mean()))}% of pixels"
    if sample.valid.any():
        length = longest(sample.flow)
        above = (f"under {top} px" for top in (4, 16, 64, 200) if length < top)
        yield "longest flow", next(above, "200 px up")
    if isinstance(item, Window | photos.VideoPair):
        yield "size", f"{width} x {height}"
    elif item.format not in DRAWN:
        yield from image_facts(item.files[0])
    if isinstance(item, Window):
        yield "interval", f"{item.seconds() / 60:.3g} minutes"
