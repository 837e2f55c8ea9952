"""The answer without a network: each keypoint's mean place in training, and each length's mean there."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from taskzoo.datamodules.keypoints.batch import KeypointBatch
from taskzoo.tasks.keypoints.prediction import KeypointPrediction

State = Mapping[str, Tensor]

#: K x 2 shares of the object's box, or of the frame where the labels have none. Older checkpoints hold only this.
IN_REGION = "mean_position"
#: K x 2 shares of the frame.
IN_FRAME = "mean_frame_position"
#: For each unit, 2 x K x K: how often two keypoints were labelled together, and the sum of their distances.
#: Every pair is kept, since `eval` may name other lengths than training did.
DISTANCES = {"mm": "distances_mm", "px": "distances_px"}


def fit(batches: Iterable[KeypointBatch]) -> dict[str, Tensor]:
    """Return the state that `answer` needs."""
    in_region = []
    in_frame = []
    samples: list[tuple[Tensor, Tensor]] = []
    for batch in batches:
        in_region.append((batch.points - batch.region[:, None, :2]) / batch.region[:, None, 2:])
        in_frame.append(batch.points / batch.frame_size[:, None])
        samples += zip(batch.points, batch.spacing, strict=True)
    in_mm = _distances([points * spacing for points, spacing in samples])
    # Samples without a spacing may come from another device, so they have a mean of their own where they can.
    unspaced = _distances([points.where(spacing.isnan(), math.nan) for points, spacing in samples])
    in_px = unspaced.where(unspaced[0] > 0, _distances([points for points, _ in samples]))
    return {
        IN_REGION: torch.cat(in_region).nanmean(0).nan_to_num(0.5),
        IN_FRAME: torch.cat(in_frame).nanmean(0).nan_to_num(0.5),
        DISTANCES["mm"]: in_mm,
        DISTANCES["px"]: in_px,
    }


def _distances(samples: list[Tensor]) -> Tensor:
    totals = samples[0].new_zeros(2, len(samples[0]), len(samples[0]))
    for points in samples:
        distances = torch.hypot(*(points[:, None] - points).unbind(2))
        totals += torch.stack([distances.isfinite(), distances.nan_to_num()])
    return totals


def is_complete(state: State) -> bool:
    """Tell a state of today's `fit` from an older or empty one."""
    return IN_FRAME in state


def answer(state: State, batch: KeypointBatch, ends: Tensor, sees_box: bool) -> KeypointPrediction | None:
    """Return what `state` can say from no more than the network is told. A length that it cannot is not found."""
    has_no_box = all(truth.annotation is None for truth in batch.truth)
    if sees_box or (has_no_box and not is_complete(state)):
        places = state.get(IN_REGION)
        corner, size = batch.region[:, None].split(2, 2)
    else:
        places = state.get(IN_FRAME)
        size = batch.frame_size[:, None]
        corner = torch.zeros_like(size)
    if places is None:
        return None
    points = corner + places.to(size) * size
    lengths = _mean_lengths(state, batch.spacing, ends)
    found = torch.ones_like(lengths).masked_fill_(lengths.isnan(), math.nan)
    return KeypointPrediction(points, torch.ones_like(points[..., 0]), lengths, found, curves=[], heatmaps=())


def _mean_lengths(state: State, spacing: Tensor, ends: Tensor) -> Tensor:
    """Return N x M lengths, in mm where the spacing is known. They are NaN where training had none."""
    if not is_complete(state):
        return spacing.new_full((len(spacing), len(ends)), math.nan)
    means = {}
    for unit, key in DISTANCES.items():
        counts, totals = state[key].to(spacing)[:, ends[:, 0], ends[:, 1]]
        means[unit] = totals / counts
    mm_per_pixel = spacing.mean(1, keepdim=True)
    in_mm: Tensor = means["mm"].where(~means["mm"].isnan(), means["px"] * mm_per_pixel)
    return in_mm.where(~mm_per_pixel.isnan(), means["px"])
