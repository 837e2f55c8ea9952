"""An animal's size and centre, as the labels show them. All scales and distances follow from these two."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from taskzoo.datamodules.keypoints.geometry import SIZE_MULTIPLE, Size
from taskzoo.datamodules.keypoints.labels import Array, KeypointItem, Labels
from taskzoo.errors import UserError, suggestion

log = logging.getLogger(__name__)

#: The crop is so much wider than the animal, whose centre is not found exactly.
CROP_MARGIN = 1.1
#: Animals are scaled only if their crop would leave this range.
SMALLEST_CROP, LARGEST_CROP = 64, 256
#: The centre network sees animals at this size. At half of it, those that touch merge into one peak.
SIZE_FOR_CENTRES = 72
#: The side of the crops that the centre network learns from.
CENTRE_CROP = 128
#: The percentage of the labelled animals that fit into the size.
FITTING = 95
#: For labels of single points, which show no size.
ASSUMED_SIZE = 64.0
#: A keypoint can mark the centre if this share of the animals has it,
OFTEN_LABELLED = 0.9
#: and it does so alone if it is within this share of their radius from the middle.
NEAR_THE_MIDDLE = 0.25
ANIMALS_MEASURED = 2000


@dataclass(frozen=True)
class Body:
    """`size` is the diameter in pixels of the circle that holds an animal, around the mean of the channels `centre`."""

    size: float
    centre: Sequence[int]

    @classmethod
    def named(cls, size: float, centre: Sequence[str], names: Sequence[str]) -> "Body":
        for name in map(str, centre):
            if name not in names:
                raise UserError(f"task.centre_keypoints: {name} is no keypoint. {suggestion(name, names)}")
        return cls(size, [names.index(str(name)) for name in centre])

    def described(self, names: Sequence[str]) -> dict[str, object]:
        """Return the task's arguments that `named` takes."""
        return {"animal_size": self.size, "centre_keypoints": [names[channel] for channel in self.centre]}

    @property
    def crop(self) -> Size:
        """What `data.crop_size=auto` stands for."""
        side = math.ceil(CROP_MARGIN * self.size / SIZE_MULTIPLE) * SIZE_MULTIPLE
        side = min(max(side, SMALLEST_CROP), LARGEST_CROP)
        return side, side

    def pose_scale(self, crop: Size) -> float:
        """Pixels keep their size, unless the animal would not fit the crop or would be only a few cells long."""
        needed = CROP_MARGIN * self.size
        return min(min(crop) / needed, max(1, SMALLEST_CROP / needed))

    @property
    def centre_scale(self) -> float:
        return min(1, SIZE_FOR_CENTRES / self.size)

    def centres(self, poses: Array) -> Array:
        """Return A x 2 for A x K x 2. An animal without the centre's keypoints has the mean of its others."""
        is_labelled = ~np.isnan(poses[..., :1])
        chosen = is_labelled & np.isin(np.arange(poses.shape[1]), self.centre)[:, None]
        counted = np.where(chosen.any(1, keepdims=True), chosen, is_labelled)
        return np.asarray(np.where(counted, poses, 0).sum(1) / counted.sum(1))


def poses_of(animals: Sequence[Labels], names: Sequence[str]) -> Array:
    """Return A x K x 2, with NaN for a point that has no position."""
    poses = np.full((len(animals), len(names), 2), np.nan)
    for pose, labels in zip(poses, animals, strict=True):
        for point, name in zip(pose, names, strict=True):
            if strokes := labels.get(name):
                point[:] = strokes[0].points[0]
    return poses


def measure_body(
    animals: Sequence[KeypointItem], names: Sequence[str], size: float | None, centre: Sequence[str] | None
) -> Body:
    """Return the body of these animals. `size` and `centre` are the task's keys, which the labels fill in."""
    if size is not None and centre:
        return Body.named(size, centre, names)
    if not animals:
        raise UserError("task.animals: the labels hold no animal. Name other data with data.root.")
    animals = animals[:: math.ceil(len(animals) / ANIMALS_MEASURED)]
    poses = poses_of([each.all_labels() for each in animals], names)
    channels = Body.named(0, centre, names).centre if centre else _central_keypoints(poses)
    if size is None:
        size = round(_size(animals, poses, Body(0, channels).centres(poses)), 1)
    return Body(size, channels)


def _distances(poses: Array, centres: Array) -> Array:
    return np.asarray(np.linalg.norm(poses - centres[:, None], axis=2))


def _central_keypoints(poses: Array) -> list[int]:
    """One point in the middle is easier to see than a mean, which also moves whenever a leg is hidden."""
    steady = np.flatnonzero((~np.isnan(poses[..., 0])).mean(0) >= OFTEN_LABELLED)
    if not len(steady):
        return list(range(poses.shape[1]))
    distances = _distances(poses, np.nanmean(poses, 1))
    typical = np.nanmedian(distances[:, steady], 0)
    is_central = typical.min() <= NEAR_THE_MIDDLE * np.median(np.nanmax(distances, 1))
    return [int(steady[typical.argmin()])] if is_central else steady.tolist()


def _size(animals: Sequence[KeypointItem], poses: Array, centres: Array) -> float:
    size = 2 * float(np.percentile(np.nanmax(_distances(poses, centres), 1), FITTING))
    if size >= 1:
        return size
    annotations = (each.annotation for each in animals)
    if sides := [each.box[2:].max() for each in annotations if each and each.has_own_box and each.has_extent]:
        return float(np.percentile(sides, FITTING))
    log.warning(
        "Each animal has one point and no box, so it is taken to be %d px long. Set task.animal_size to its length.",
        ASSUMED_SIZE,
    )
    return ASSUMED_SIZE
