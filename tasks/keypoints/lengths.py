"""Measures the lengths between predicted points, in millimetres only where one spacing holds for both ends."""

import math

import torch
from torch import Tensor

from taskzoo.datamodules.keypoints.batch import KeypointBatch, KeypointInput
from taskzoo.io.dicom import spacing_within
from taskzoo.metrics.keypoints import measure
from taskzoo.tasks.keypoints import decoding
from taskzoo.tasks.keypoints.finder import ShapeFinder
from taskzoo.tasks.keypoints.heatmaps import Heatmaps
from taskzoo.tasks.keypoints.prediction import KeypointPrediction
from taskzoo.tasks.keypoints.scores import Scorer


def with_lengths(
    batch: KeypointBatch | KeypointInput, points: Tensor, confidence: Tensor, ends: Tensor
) -> KeypointPrediction:
    """Return a prediction of these points and their lengths. `ends` is M x 2: the channels at each length's ends."""
    lengths = measure(points, ends, spacings(batch, points, ends))
    return KeypointPrediction(
        points, confidence, lengths, confidence[:, ends].amin(2), curves=[], heatmaps=()
    )


def measured(
    batch: KeypointBatch | KeypointInput, found: KeypointPrediction, ends: Tensor
) -> KeypointPrediction:
    """Return `found` with its lengths and their units."""
    unknown = spacings(batch, found.points, ends)[..., 0].isnan().tolist()
    units = [["px" if each else "mm" for each in row] for row in unknown]
    lengths = with_lengths(batch, found.points, found.confidence, ends)
    return lengths._replace(curves=found.curves, heatmaps=found.heatmaps, length_units=units)


def spacings(batch: KeypointBatch | KeypointInput, points: Tensor, ends: Tensor) -> Tensor:
    """Return N x M x 2 mm per pixel, which are NaN where they are unknown."""
    found = batch.spacing[:, None].repeat(1, len(ends), 1)
    for index, regions in enumerate(batch.regions if isinstance(batch, KeypointInput) else ()):
        for number, line in enumerate(points[index, ends].detach().double().cpu().numpy() if regions else ()):
            found[index, number] = found.new_tensor(spacing_within(regions, line) or (math.nan, math.nan))
    return found


@torch.no_grad()
def training_errors(
    batch: KeypointBatch, heatmaps: Heatmaps, finder: ShapeFinder, scorer: Scorer, ends: Tensor
) -> list[tuple[str, Tensor]]:
    """Return the name and the mean of each length's error in each unit, without a host sync."""
    with torch.autocast(ends.device.type, enabled=False):
        # Only the ends of lengths are decoded. The other keypoints stay at zero, and are never read.
        channels = ends.flatten()
        of_ends = {stride: maps.index_select(1, channels) for stride, maps in heatmaps.items()}
        places, heights = finder.peaks(batch, of_ends, decoding.fuse(*of_ends.values()))
        points = torch.zeros_like(batch.points).index_copy_(1, channels, places)
        confidence = torch.zeros_like(batch.points[..., 0]).index_copy_(1, channels, heights)
        found = with_lengths(batch, points, confidence, ends)
    is_scored, errors = scorer.length_errors(batch, found, ends)
    return [
        (f"{name}_error_{unit}", mean)
        for unit, rows in scorer.by_unit(batch).items()
        for name, mean in zip(
            scorer.lengths, errors.abs().where(is_scored & rows, math.nan).nanmean(0), strict=True
        )
    ]
