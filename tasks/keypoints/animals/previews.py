"""The pictures that validation shows of several animals."""

import numpy as np
from PIL import Image
from torch import Tensor

from taskzoo.core.pictures import panels
from taskzoo.datamodules.keypoints import drawing
from taskzoo.datamodules.keypoints.batch import KeypointBatch
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.io.images import Picture, to_tensor
from taskzoo.tasks.keypoints.findings import Namer, Scale
from taskzoo.tasks.keypoints.prediction import AnimalPrediction
from taskzoo.tasks.keypoints.previews import SMALLEST_SIDE

#: What is shown around the animals, as a share of their extent.
MARGIN = 0.2


def preview_row(batch: KeypointBatch, prediction: AnimalPrediction, index: int, namer: Namer) -> Tensor:
    """Return one frame's labels and prediction side by side, cut to where the animals are."""
    labels = batch.truth[index].frame
    assert batch.frame is not None and labels is not None
    frame = drawing.as_image(Picture(batch.frame[index].cpu().numpy(), None, 1))
    peaks = prediction.peaks()[index]
    found = np.where(peaks[..., 2:] >= namer.min_confidence, peaks[..., :2], np.nan)
    left, top, right, bottom = _window(np.concatenate([labels.poses, found]).reshape(-1, 2), frame.size)
    shown = frame.crop((left, top, right, bottom))
    poses = {"labels": labels.poses, "prediction": found}
    return panels({title: _drawn(shown.copy(), each - (left, top), namer) for title, each in poses.items()})


def _window(points: Array, size: tuple[int, int]) -> list[int]:
    points = points[np.isfinite(points).all(1)]
    if not len(points):
        return [0, 0, *size]
    reach = max(SMALLEST_SIDE / 4, (0.5 + MARGIN) * np.ptp(points, axis=0).max())
    middle = ((points.min(0) + points.max(0)) / 2).clip(0, size)
    return [int(each) for corner in (middle - reach, middle + reach) for each in corner.clip(0, size)]


def _drawn(picture: Image.Image, poses: Array, namer: Namer) -> Tensor:
    namer = namer._replace(lengths={})
    animals = (namer.name(pose, np.where(np.isnan(pose[:, 0]), -1.0, 1.0), {}, Scale()) for pose in poses)
    return to_tensor(np.asarray(namer.draw(picture, animals)))
