"""Flow samples as they leave the loader, in their files' own depth, and how a device makes batches of them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from taskzoo.core.data.packed import to_unit
from taskzoo.datamodules.flow.augment import MOST_ERASED, Crop, Size, Span
from taskzoo.datamodules.flow.batch import FlowBatch, FlowInput, FlowItem, Pair

#: Windows are padded to multiples of this, so that frames of nearly one size are stacked together.
WINDOW_MULTIPLE = 64
#: Resampled flow is unknown where known pixels have less than this share in it.
LEAST_SHARE = 0.1
OUTSIDE = -3.0


class PackedFrames(NamedTuple):
    """Two photos to predict on, each N x H x W x C."""

    name: Any
    seed: Any
    first: Any
    second: Any

    def unpack(self) -> FlowInput:
        first, second = (to_unit(each.permute(0, 3, 1, 2).contiguous()) for each in (self.first, self.second))
        return FlowInput(self.name, self.seed, first, second)


class PackedCrop(NamedTuple):
    """The h x w window of a pair that an H x W training crop is made from, with what was drawn for it."""

    name: Any
    seed: Any
    per_image: Any
    channels: Any  # N times `range(channels)` of the batch, which stays on the host
    frames: Any  # N x 2 x h x w x C
    flow: Any  # N x 2 x h x w, NaN where unknown
    observed: Any  # N x 1 x h x w, for the unsupervised loss; otherwise None
    rows: Any  # N x 2 x H: each row's place in the window as `grid_sample` takes it, and the nearest row's
    columns: Any  # N x 2 x W, likewise. In both, padding has the edge's place, and OUTSIDE as its nearest
    flow_factors: Any  # N x 2
    colours: Any  # as in `Crop`. Where it is None, nothing is zoomed either
    erased_rows: Any  # N x MOST_ERASED x H; None without an eraser
    erased_columns: Any  # N x MOST_ERASED x W

    def unpack(self) -> FlowBatch:
        places = torch.broadcast_tensors(self.columns[:, :, None], self.rows[..., None])
        grid, nearest_grid = torch.stack(places, 4).unbind(1)
        inside = (self.rows[:, 1, :, None] > OUTSIDE) & (self.columns[:, 1, None] > OUTSIDE)
        mode = "nearest" if self.colours is None else "bilinear"
        resampled = partial(grid_sample, grid=grid, mode=mode, padding_mode="border", align_corners=False)

        def is_set(mask: Tensor) -> Tensor:
            return grid_sample(mask, nearest_grid, "nearest", align_corners=False)[:, 0].bool()

        def widened(images: Tensor) -> Tensor:
            return images.expand(*images.shape[:-3], len(self.channels[0]), -1, -1).contiguous()

        plain = torch.stack(
            [resampled(to_unit(each).permute(0, 3, 1, 2)) for each in self.frames.unbind(1)], 1
        )
        shown = plain if self.colours is None else _recoloured(plain, self.colours, inside)
        first, second = shown.unbind(1)
        if self.erased_rows is not None:
            hidden = (self.erased_rows[..., None] & self.erased_columns[:, :, None]).any(1, keepdim=True)
            second = torch.where(hidden, _means(second, inside)[..., None, None], second)

        # Flow is interpolated from known pixels alone, so sparse truth stays true.
        is_known = self.flow.sum(1, keepdim=True).abs_() < torch.inf
        known = is_known.float()
        share = resampled(known)
        valid = is_set(known) & (share[:, 0] >= LEAST_SHARE)
        flow = resampled(self.flow.where(is_known, 0)).div_(share).mul_(self.flow_factors[..., None, None])
        flow.masked_fill_(~valid[:, None], 0)

        batch = FlowBatch(
            self.name, self.seed, widened(first), widened(second), flow, valid, None, self.per_image
        )
        if self.observed is None:
            return batch
        return batch._replace(plain=widened(plain), observed=is_set(self.observed.float()))


def _means(images: Tensor, inside: Tensor) -> Tensor:
    """Return each channel's mean without the padding. In float64, the order of a batch's sums does not show."""
    sums = images.where(inside[:, None], 0).sum((2, 3), dtype=torch.float64)
    return (sums / inside.sum((1, 2))[:, None]).float()


def _recoloured(frames: Tensor, colours: Tensor, inside: Tensor) -> Tensor:
    """Mix the channels one by one, since a GPU may round a matrix product to TF32."""
    *factors, of_mean = colours[..., None, None].unbind(3)
    mean = _means(frames[:, 0], inside).mean(1).view(-1, 1, 1, 1, 1)
    mixed = (of_mean * mean).expand_as(frames).contiguous()
    for channel, factor in zip(frames.split(1, 2), factors, strict=True):
        mixed.addcmul_(channel, factor)
    return mixed.clamp_(0, 1)


def pack_crop(
    item: FlowItem, seed: int, pair: Pair, observed: Any, crop: Crop, size: Size, channels: int
) -> PackedCrop:
    """Copy the window that `crop` reads. The shapes do not depend on the draw, so that samples can be stacked."""
    rows, columns = crop.rows, crop.columns
    height, width = (
        min(most, side + -side % WINDOW_MULTIPLE)
        for most, side in zip(crop.reach, pair.flow.shape, strict=False)
    )

    def windows(*arrays: Any) -> Tensor:
        padded = np.empty((len(arrays), height, width, *arrays[0].shape[2:]), arrays[0].dtype)
        padded[:, rows.length :] = padded[:, :, columns.length :] = 0
        for window, array in zip(padded, arrays, strict=True):
            cut = array[rows.start :, columns.start :][: rows.length, : columns.length]
            window[: rows.length, : columns.length] = cut
        return torch.from_numpy(padded)

    factors = [span.shown / span.length * (-1 if span.flipped else 1) for span in (columns, rows)]
    erased = crop.erased
    return PackedCrop(
        item.name,
        seed,
        per_image=torch.tensor(item.format == "kitti"),
        channels=range(channels),
        frames=windows(pair.first, pair.second),
        flow=windows(*pair.flow.transpose(2, 0, 1)),
        observed=None if observed is None else windows(observed),
        rows=_places(rows, size[0], height),
        columns=_places(columns, size[1], width),
        flow_factors=torch.tensor(factors),
        colours=crop.colours,
        erased_rows=None if erased is None else _covered([each[0] for each in erased], rows, size[0]),
        erased_columns=None if erased is None else _covered([each[1] for each in erased], columns, size[1]),
    )


def _places(span: Span, side: int, window_side: int) -> Tensor:
    """Say where `cv2.resize` would read each pixel along one axis, as `PackedCrop.rows`."""
    linear = ((np.arange(span.shown) + 0.5) * (span.length / span.shown) - 0.5).clip(0, span.length - 1)
    numbers = np.arange(span.length, dtype=np.float32)[None]
    nearest = cv2.resize(numbers, (span.shown, 1), interpolation=cv2.INTER_NEAREST_EXACT)[0]
    pixels = np.stack([linear, nearest])[:, :: -1 if span.flipped else 1]
    places = np.empty((2, side), np.float32)
    places[:, : span.shown] = (2 * pixels + 1) / window_side - 1
    places[:, span.shown :] = [[places[0, span.shown - 1]], [OUTSIDE]]
    return torch.from_numpy(places)


def _covered(parts: Sequence[slice], span: Span, side: int) -> Tensor:
    """Mark what each rectangle covers along one axis. Padding repeats the edge."""
    marks = np.zeros((MOST_ERASED, side), bool)
    for mark, part in zip(marks, parts, strict=False):
        mark[part] = True
    marks[:, span.shown :] = marks[:, span.shown - 1, None]
    return torch.from_numpy(marks)
