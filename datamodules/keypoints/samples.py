"""Turns an item into a sample: reads it upright, frames it, augments it and draws its targets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from taskzoo.datamodules.keypoints import geometry
from taskzoo.datamodules.keypoints.batch import KeypointBatch, Truth
from taskzoo.datamodules.keypoints.geometry import Size, transform
from taskzoo.datamodules.keypoints.labels import (
    Annotation,
    Array,
    KeypointItem,
    Labels,
    positions_of,
    sample_stroke,
)
from taskzoo.datamodules.keypoints.targets import STRIDES, TargetStyle, render
from taskzoo.datamodules.keypoints.views import View, view_of
from taskzoo.errors import DataError
from taskzoo.io.dicom import spacing_within
from taskzoo.io.images import Pixels, orient_points
from taskzoo.io.images.pixels import white

FIRST_TRANSPOSED = 5  # EXIF orientations from here on swap width and height


class Scene(NamedTuple):
    """An item's labels in its upright image."""

    size: Size
    labels: Labels
    annotation: Annotation | None
    ignored: tuple[Annotation, ...]
    spacing: tuple[float, float]
    is_turned: bool = False  # the labels were made on the stored image, and have been turned upright
    animals: tuple["Scene", ...] = ()  # one for each of the item's

    @property
    def region(self) -> Array:
        """The object's box; the frame if there is none, or if it has no extent."""
        if self.annotation is None or not self.annotation.has_extent:
            return np.array([0, 0, self.size[1], self.size[0]], dtype=float)
        return np.concatenate([self.annotation.box[:2], self.annotation.box[2:].clip(1)])


def upright_scene(
    item: KeypointItem, size: Size, orientation: int, exif_labels: str, allow_swapped_size: bool = False
) -> Scene:
    """Move the labels with the pixels, given the upright `size` and the file's EXIF `orientation`."""
    if item.animals:
        settings = (size, orientation, exif_labels, allow_swapped_size)
        calibrated = (replace(each, spacing=item.spacing, regions=item.regions) for each in item.animals)
        animals = tuple(upright_scene(each, *settings) for each in calibrated)
        return animals[0]._replace(animals=animals)
    if allow_swapped_size and item.labelled_size in (size, size[::-1]):
        item = replace(item, labelled_size=None)  # its order then says nothing about a rotation either
    stored = (size[1], size[0]) if orientation >= FIRST_TRANSPOSED else size
    labels = item.all_labels()
    # A labelled sample is scored in one unit, so in mm only if one region holds all of its labels.
    known = spacing_within(item.regions, positions_of(labels)) if item.regions else item.spacing
    spacing = known or (math.nan, math.nan)
    spacing = (spacing[1], spacing[0]) if orientation >= FIRST_TRANSPOSED else spacing
    scene = Scene(size, labels, item.annotation, item.ignored, spacing)
    if not _labelled_as_stored(item, size, stored, orientation, exif_labels):
        return scene

    def turn(points: Array) -> Array:
        return np.asarray(orient_points(points - 0.5, orientation, *stored) + 0.5, dtype=float)

    def turn_annotation(each: Annotation) -> Annotation:
        corners = turn(np.stack([each.box[:2], each.box[:2] + each.box[2:]]))
        return each._replace(
            points=turn(each.points), box=np.concatenate([corners.min(0), np.ptp(corners, 0)])
        )

    labels = {
        name: tuple(stroke._replace(points=turn(stroke.points)) for stroke in strokes)
        for name, strokes in scene.labels.items()
    }
    annotation = item.annotation and turn_annotation(item.annotation)
    return Scene(size, labels, annotation, tuple(map(turn_annotation, item.ignored)), spacing, is_turned=True)


def _labelled_as_stored(item: KeypointItem, size: Size, stored: Size, orientation: int, choice: str) -> bool:
    stated = item.labelled_size
    if stated is not None and stated not in (size, stored):
        sizes = (
            f"{item.files[0]} is {size[1]} x {size[0]} px, but the labels of {item.name} were made on "
            f"{stated[1]} x {stated[0]} px."
        )
        if stated == size[::-1]:
            raise DataError(
                f"{sizes} Their width and height are swapped. If the positions are right, add "
                "data.allow_swapped_size=true and look at the sheet of `check`. If the image was turned "
                "after labelling, turn it back."
            )
        raise DataError(f"{sizes} Restore the image, or scale the labels and their stated size.")
    if orientation <= 1:
        return False
    if stated is not None and size != stored:
        return stated == stored
    choice = item.labelled_as if choice == "auto" and item.labelled_as else choice
    if choice == "auto":
        raise DataError(
            f"{item.files[0]} has an EXIF rotation, and its size does not show whether {item.name} was "
            "labelled before or after turning it. Set data.exif_labels=upright or stored, and look at "
            "the sheet of `check`."
        )
    return choice == "stored"


def check_positions(item: KeypointItem, scene: Scene) -> None:
    """Refuse labels further outside the image than its longer side, since they must belong to another image."""
    height, width = scene.size
    margin = max(*scene.size, geometry.SIZE_MULTIPLE)
    for name in reaching_out(scene.labels, -margin, -margin, width + margin, height + margin):
        raise DataError(
            f"{item.files[0]}, frame {item.name}, keypoint {name}: the label lies far outside the "
            f"{width} x {height} px image. Coordinates must be in its pixels."
        )


def count_cut_when_centred(labels: Labels, placement: Array, crop: Size, size: Size) -> int:
    """Do `count_cut` for the middle `size` of an undistorted crop, quickly enough for every item at start-up."""
    (zoom, _, x), (_, _, y), _ = placement.tolist()
    left = ((crop[1] - size[1]) / 2 - x) / zoom
    top = ((crop[0] - size[0]) / 2 - y) / zoom
    return len(reaching_out(labels, left, top, left + size[1] / zoom, top + size[0] / zoom))


def reaching_out(labels: Labels, left: float, top: float, right: float, bottom: float) -> list[str]:
    """Name the labels that leave a window. Plain Python is faster than NumPy on so few points."""
    names = {
        name: None
        for name, strokes in labels.items()
        for stroke in strokes
        for x, y in stroke.points.tolist()
        if not (left <= x <= right and top <= y <= bottom)
    }
    return list(names)


def count_cut(labels: Labels, matrix: Array, size: Size) -> int:
    """How many labels lie wholly or partly outside an input of this size."""
    strokes = [np.concatenate([stroke.points for stroke in each]) for each in labels.values() if each]
    if not strokes:
        return 0
    moved = transform(matrix, np.concatenate(strokes))
    outside = ((moved < 0) | (moved > size[::-1])).any(1)
    starts = np.cumsum([0, *map(len, strokes[:-1])])
    return int(np.logical_or.reduceat(outside, starts).sum())


def network_input(frames: Sequence[Pixels | None], matrix: Array, size: Size, gamma: float = 1) -> Tensor:
    """Warp each frame into three channels in -0.5..0.5. A missing one is black."""
    view = view_of(frames, matrix, size, gamma)
    return view.draw_into(torch.empty(view.shape))


def must_average(matrix: Array) -> bool:
    """Whether a view shrinks so much that bilinear sampling alone would skip pixels."""
    return bool(matrix[0, 0] <= 0.5)


def fitted_input(frames: Sequence[Pixels | None], matrix: Array, size: Size) -> Tensor:
    """Do `network_input` for whole frames that are scaled to fit, at a video decoder's pace.

    It differs by rounding, which before OpenCV 5 is to 1/32 px, so training does not use it.
    """
    if must_average(matrix):
        return network_input(frames, matrix, size)
    image = np.empty((len(frames), 3, *size), np.float32)
    for channels, pixels in zip(image, frames, strict=True):
        fit_into(channels, np.zeros((1, 1, 1), np.uint8) if pixels is None else pixels, matrix)
    return torch.from_numpy(image).flatten(0, 1)


def fit_into(channels: Pixels, pixels: Pixels, matrix: Array) -> None:
    """Fill 3 x height x width `channels` with one frame of `fitted_input`."""
    of_centres = (geometry.translation(-0.5, -0.5) @ matrix @ geometry.translation(0.5, 0.5))[:2]
    warped = cv2.warpAffine(pixels.astype(np.float32), of_centres, channels.shape[:0:-1])
    cv2.addWeighted(warped, 1 / white(pixels.dtype), warped, 0, -0.5, warped)
    cv2.split(warped, list(channels[: pixels.shape[2]]))
    channels[pixels.shape[2] :] = channels[0]  # grey is shown three times


class FrameCanvas:
    """The `Canvas` of frames that `matrix` only shifts by whole pixels.

    It is no dataclass, as Lightning would search one for tensors.
    """

    def __init__(self, frames: Sequence[Pixels | None], matrix: Array, size: Size) -> None:
        self.frames = frames
        self.shift_x, self.shift_y = map(int, matrix[:2, 2])
        self.shape = size

    def window(self, rows: slice, columns: slice) -> Tensor:
        x = columns.start - self.shift_x
        y = rows.start - self.shift_y
        size = (rows.stop - rows.start, columns.stop - columns.start)
        # Frames that are cut at the window's corner are only padded, and not resampled.
        cut = [None if pixels is None else pixels[max(y, 0) :, max(x, 0) :] for pixels in self.frames]
        return network_input(cut, geometry.translation(max(-x, 0), max(-y, 0)), size)


def view_fields(scene: Scene, matrix: Array) -> tuple[Tensor, Tensor, Tensor]:
    """A sample's `to_source`, `frame_size` and `spacing`."""
    to_source = torch.from_numpy(np.linalg.inv(matrix)[:2]).float()
    return to_source, torch.tensor(scene.size[::-1], dtype=torch.float32), torch.tensor(scene.spacing)


@dataclass(frozen=True)
class Labeller:
    """Adds the labels and targets to a network input."""

    names: Sequence[str]
    curves: frozenset[str]
    trained: Sequence[str]
    style: TargetStyle
    weighted: bool

    @cached_property
    def points(self) -> frozenset[str]:
        return frozenset(self.names) - self.curves

    def sample(
        self, item: KeypointItem, seed: int, image: Tensor | View, scene: Scene, matrix: Array, train: bool
    ) -> KeypointBatch:
        size = (image.shape[1], image.shape[2])
        labels = {name: scene.labels[name] for name in self.names if name in scene.labels}
        channels = [
            [stroke._replace(points=transform(matrix, stroke.points)) for stroke in labels.get(name, ())]
            for name in self.trained
        ]
        maps = [render(channels, size, stride, self.style, self.weighted) for stride in STRIDES]
        points = np.full((len(self.names), 2), np.nan, np.float32)
        for row, name in zip(points, self.names, strict=True):
            if name not in self.curves and labels.get(name) and len(labels[name][0].points) == 1:
                row[:] = labels[name][0].points[0]
        truth = Truth({})
        if not train:
            shapes = {name: list(map(sample_stroke, strokes)) for name, strokes in labels.items() if strokes}
            truth = Truth(shapes, str(item.image), scene.annotation, scene.ignored, item.cine)
        fields: list[Any] = [
            *(item.name, seed, image, *view_fields(scene, matrix)),
            torch.from_numpy(scene.region).float(),
            torch.from_numpy(points),
            torch.tensor([labels.get(name) == () for name in self.names]),
            torch.tensor(float(count_cut(labels, matrix, size))),
            torch.tensor([name in labels for name in self.trained]),
            *(torch.from_numpy(targets) for targets, _ in maps),
            *(torch.from_numpy(weights) for _, weights in maps),
            truth,
        ]
        return KeypointBatch(*fields)


def renamed(scene: Scene, mirror: Mapping[str, str]) -> Scene:
    """The labels of the flipped image, in which each left keypoint is a right one."""
    return scene._replace(
        labels={mirror[name]: each for name, each in scene.labels.items() if name in mirror}
    )
