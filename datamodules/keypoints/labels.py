"""Labels as every reader returns them.

A position is (x, y) in pixels from the image's top left corner, so the first pixel's centre is (0.5, 0.5).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskzoo.core.items import Item
from taskzoo.io.dicom import Region, Spacing

Array = NDArray[np.float64]

#: DeepLabCut and SLEAP put a pixel's centre at whole numbers, and we put its corner there.
TO_OUR_PIXELS = 0.5
#: The share of its box that an object is taken to fill where the labels state no area. Ultralytics uses the same.
BOX_FILL = 0.53


class Stroke(NamedTuple):
    """One position for a point, or the control points of a curve."""

    points: Array  # n x 2
    #: In Unity's later format: for each control point, whether a straight line leaves it.
    straight: tuple[bool, ...] | None = None


#: Each keypoint's instances. An empty tuple means that it is not in the image; a missing name, unknown.
Labels = dict[str, tuple[Stroke, ...]]


class Annotation(NamedTuple):
    """One object of a COCO file."""

    order: tuple[int, int]  # its image's rank by id, and its place in the file; they break ties in OKS AP
    category: str
    names: tuple[str, ...]
    points: Array  # one row per name, NaN where unlabelled
    box: Array  # x, y, width, height
    area: float | None  # None where the object has none, so that OKS cannot score it
    crowd: bool = False
    has_own_box: bool = True  # otherwise `box` is the one around its keypoints

    @property
    def is_labelled(self) -> bool:
        return not np.isnan(self.points).all()

    @property
    def has_extent(self) -> bool:
        return bool(self.box[2:].max() >= 1)

    def marks_a_part(self, image_size: Sequence[float] | None) -> bool:
        """Tell whether the box has an extent, and is not simply the whole image of this height and width."""
        is_whole = image_size is not None and (self.box[2:] + 1 >= image_size[::-1]).all()
        return self.has_extent and not is_whole

    def is_boxed(self, image_size: Sequence[float] | None) -> bool:
        return self.has_own_box and self.marks_a_part(image_size)


class Origin(NamedTuple):
    """Which part of its file an input of `predict` is."""

    stem: str  # of that file's outputs
    frames: tuple[int, int] | None = None  # the first of a stretch of video, and the one after its last
    box: list[float] | None = None  # x, y, width and height
    coco_fields: dict[str, Any] | None = None  # of the annotation or detection that gave the box


@dataclass(frozen=True, slots=True)
class KeypointItem(Item):
    """An image, or one annotated object in it."""

    labels: Labels = field(default_factory=dict)
    annotation: Annotation | None = None
    #: The image's crowds and objects without keypoints. Finding one of those is not a mistake.
    ignored: tuple[Annotation, ...] = ()
    #: (height, width) of the image as the labelling tool saw it, if the labels say.
    labelled_size: tuple[int, int] | None = None
    #: Whether positions are in the `stored` or the `upright` image, if the format says.
    labelled_as: str | None = None
    spacing: Spacing | None = None  # along the stored image's x and y, where one holds for all of it
    video: str | None = None  # where the labels or a Unity name say which video the image is from
    origin: Origin | None = None  # in `predict`, for all but a whole image
    regions: tuple[Region, ...] = ()  # of an ultrasound frame, in place of `spacing`
    individual: str | None = None  # the animal's name or track, which holds within its video
    frame: int | None = None  # the labelled frame's number, where the first file is a video or cine
    dataset: str | None = None  # which video, where the first file is HDF5, as SLEAP's packages are
    animals: tuple["KeypointItem", ...] = ()  # under `task.animals`, all that the frame shows
    cine: int | None = None  # under `task.chambers`, a number that the frames of one recording share

    @property
    def image(self) -> tuple[tuple[Path, ...], str | None, int | None]:
        """What the items of one image or frame have in common."""
        return self.files[:1], self.dataset, self.frame

    @property
    def is_clip(self) -> bool:
        """Whether it is a stretch of a video or cine."""
        return bool(self.origin and self.origin.frames)

    @property
    def image_name(self) -> str:
        """`name` without the object's number."""
        image, _, number = self.name.rpartition("#")
        return image if self.annotation and image and number.isdigit() else self.name

    def all_labels(self) -> Labels:
        """Return `labels`, or the annotation's points. These become strokes only here, as COCO has millions."""
        if self.labels or self.annotation is None:
            return self.labels
        names = self.annotation.names
        points = self.annotation.points
        return {names[n]: (Stroke(points[n : n + 1]),) for n in np.flatnonzero(~np.isnan(points[:, 0]))}


def frame_name(video: str | None, frame: int) -> str:
    """Return what a video's labelled frame is called."""
    return f"{video}/{frame:06d}"


@dataclass
class Schema:
    """The keypoints that a label file knows, in channel order."""

    names: list[str] = field(default_factory=list)
    curves: set[str] = field(default_factory=set)
    colours: dict[str, list[float]] = field(default_factory=dict)
    skeleton: list[list[str]] = field(default_factory=list)  # the pairs that pictures join by a line
    flip_pairs: list[list[str]] | None = None  # the names that trade places in a mirror, if the file says
    individuals: list[str] = field(default_factory=list)  # those of a DeepLabCut project of several animals

    def add(self, name: str, curve: bool = False) -> None:
        if name not in self.names:
            self.names.append(name)
        if curve or name.startswith("curve-"):
            self.curves.add(name)

    def join(self, *ends: object) -> None:
        """Add a line to the skeleton, if `ends` are two of the keypoints."""
        bone = [str(end) for end in ends]
        if len(bone) == 2 and set(bone) <= set(self.names) and bone not in self.skeleton:
            self.skeleton.append(bone)


def positions_of(labels: Labels) -> Array:
    """Return the positions of all labels, as n x 2."""
    return np.concatenate(
        [np.empty((0, 2)), *(each.points for strokes in labels.values() for each in strokes)]
    )


def box_around(points: Array) -> Array:
    """Return the x, y, width and height of the smallest box around n x 2 positions."""
    return np.concatenate([points.min(0), np.ptp(points, axis=0)])


def polyline_lengths(points: Array) -> Array:
    """Distance along a polyline to each of its vertices."""
    return np.concatenate([[0], np.cumsum(np.hypot(*np.diff(points, axis=0).T))])


def points_along(line: Array, shares: Array) -> Array:
    """Return the points at these shares of a polyline's length."""
    along = polyline_lengths(line)
    return np.stack([np.interp(shares * along[-1], along, values) for values in line.T], 1)


def sample_stroke(stroke: Stroke) -> Array:
    """Points along a label's natural cubic spline: one per unit of length, or two in the later format."""
    points = stroke.points
    if len(points) == 1:
        return points
    along = polyline_lengths(points)
    if along[-1] < 1e-6:
        return points[:1]
    if stroke.straight is None:
        moved = np.diff(along, prepend=-1) > 1e-9
        return _spline(along[moved], points[moved], ceil(along[-1]))
    corners = {0, len(points) - 1}
    for index in np.flatnonzero(stroke.straight[:-1]):
        corners |= {int(index), int(index) + 1}
    runs = []
    for first, last in pairwise(sorted(corners)):
        knots = np.arange(last - first + 1, dtype=float)
        runs.append(_spline(knots, points[first : last + 1], ceil(2 * (along[last] - along[first]))))
    return np.concatenate(runs)


def _spline(knots: Array, points: Array, count: int) -> Array:
    from scipy.interpolate import CubicSpline  # slow to import, and most data has no curves

    spline = CubicSpline(knots, points, bc_type="natural")
    return np.asarray(spline(np.linspace(knots[0], knots[-1], max(count, 2))))
