"""Measures the lengths between predicted points, in millimetres only where one spacing holds for both ends."""

import math

from torch import Tensor

from taskzoo.datamodules.keypoints.batch import KeypointBatch, KeypointInput
from taskzoo.io.dicom import spacing_within
from taskzoo.metrics.keypoints import measure
from taskzoo.tasks.keypoints.prediction import KeypointPrediction


def with_lengths(
    batch: KeypointBatch | KeypointInput, points: Tensor, confidence: Tensor, ends: Tensor
) -> KeypointPrediction:
    """Return a prediction of these points and their lengths. `ends` is M x 2: the channels at each length's ends."""
    lengths = measure(points, ends, spacings(batch, points, ends))
    return KeypointPrediction(
        points, confidence, lengths, confidence[:, ends].amin(2), curves=[], heatmaps=()
    )


def spacings(batch: KeypointBatch | KeypointInput, points: Tensor, ends: Tensor) -> Tensor:
    """Return N x M x 2 mm per pixel, which are NaN where they are unknown."""
    found = batch.spacing[:, None].repeat(1, len(ends), 1)
    for index, regions in enumerate(batch.regions if isinstance(batch, KeypointInput) else ()):
        for number, line in enumerate(points[index, ends].detach().double().cpu().numpy() if regions else ()):
            found[index, number] = found.new_tensor(spacing_within(regions, line) or (math.nan, math.nan))
    return found


def units(batch: KeypointBatch | KeypointInput, points: Tensor, ends: Tensor) -> list[list[str]]:
    """Return each sample's unit of each length."""
    unknown = spacings(batch, points, ends)[..., 0].isnan().tolist()
    return [["px" if each else "mm" for each in row] for row in unknown]
