"""Reads an item's image and its neighbouring frames, and fits the labels to the upright pixels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from taskzoo.datamodules.keypoints import geometry, media
from taskzoo.datamodules.keypoints.frames import neighbour
from taskzoo.datamodules.keypoints.geometry import Size
from taskzoo.datamodules.keypoints.labels import (
    Annotation,
    Array,
    KeypointItem,
    Labels,
    box_around,
    positions_of,
)
from taskzoo.datamodules.keypoints.phantoms import PhantomItem
from taskzoo.errors import DataError
from taskzoo.io.dicom import spacing_within
from taskzoo.io.images import Normalise, Pixels, orient_points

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
        return each._replace(points=turn(each.points), box=box_around(corners))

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


def renamed(scene: Scene, mirror: Mapping[str, str]) -> Scene:
    """The labels of the flipped image, in which each left keypoint is a right one."""
    return scene._replace(
        labels={mirror[name]: each for name, each in scene.labels.items() if name in mirror}
    )


@dataclass(frozen=True)
class SceneReader:
    """Its fields are the DataModule's arguments of the same names."""

    neighbour_offset: int
    exif_labels: str
    allow_swapped_size: bool
    normalise: Normalise = "range"

    def neighbours(self, item: KeypointItem) -> list[Path | None]:
        """Return the frames before and after, each None if it does not exist."""
        offsets = (-self.neighbour_offset, self.neighbour_offset) if self.neighbour_offset else ()
        is_still = item.files and item.frame is None
        return [neighbour(item.files[0], offset) if is_still else None for offset in offsets]

    def probe(self, item: KeypointItem) -> tuple[Scene, int]:
        """Return the labels and the image's EXIF orientation, reading only headers."""
        if item.frame is not None:
            if (size := media.probe_frame(item.files[0], item.frame, item.dataset)) is None:
                raise DataError(
                    f"{item.files[0]} has no frame {item.frame}, which is labelled. Restore the video that the "
                    "labels were made on."
                )
            return self._scene(item, size, 1), 1
        info = media.probe(item.files[0])
        if info.seconds is not None:
            raise DataError(
                f"{item.files[0]} is a video, but labels and boxes must name one of its frames as an image."
            )
        scene = self._scene(item, info.size, info.orientation)
        for file in filter(None, self.neighbours(item)):
            _check_neighbour(item, file, media.probe(file).size, scene.size)
        return scene, info.orientation

    def read(self, item: KeypointItem, keep: bool = False) -> tuple[list[Pixels | None], Scene]:
        """Return the frames in time order, and the middle one's labels. `keep` is that of `media.read`."""
        if item.files and item.frame is not None:
            return self._read_labelled_frame(item, item.frame, keep)
        if isinstance(item, PhantomItem):
            pixels = item.pixels()
            orientation = 1
        else:
            picture = media.read(item.files[0], keep=keep, normalise=self.normalise)
            pixels = picture.pixels
            orientation = picture.orientation
        scene = self._scene(item, (pixels.shape[0], pixels.shape[1]), orientation)
        frames: list[Pixels | None] = []
        for file in self.neighbours(item):
            other = None if file is None else media.read(file, keep=keep, normalise=self.normalise).pixels
            if file is not None and other is not None:
                _check_neighbour(item, file, other.shape[:2], scene.size)
            frames.append(other)
        return [*frames[:1], pixels, *frames[1:]], scene

    def _read_labelled_frame(
        self, item: KeypointItem, number: int, keep: bool
    ) -> tuple[list[Pixels | None], Scene]:
        file = item.files[0]
        frames = [
            media.read_labelled(file, each, item.dataset, keep, self.normalise)
            if each == number or media.probe_frame(file, each, item.dataset)
            else None
            for each in self._around(number)
        ]
        return frames, self._scene(item, _size_of(frames), 1)

    def read_frame(self, item: KeypointItem, number: int) -> tuple[list[Pixels | None], Scene]:
        """Do what `read` does, for one frame of a video."""
        offset = self.neighbour_offset
        count = len(media.times(item.files[0])) if offset else number + 1
        frames = [
            media.read(item.files[0], each, 2 * offset, normalise=self.normalise).pixels
            if 0 <= each < count
            else None
            for each in self._around(number)
        ]
        return frames, upright_scene(item, _size_of(frames), 1, "upright")

    def _around(self, number: int) -> tuple[int, ...]:
        offset = self.neighbour_offset
        return (number - offset, number, number + offset) if offset else (number,)

    def _scene(self, item: KeypointItem, size: Size, orientation: int) -> Scene:
        return upright_scene(item, size, orientation, self.exif_labels, self.allow_swapped_size)


def _size_of(frames: Sequence[Pixels | None]) -> Size:
    height, width, _ = next(each for each in frames if each is not None).shape
    return height, width


def _check_neighbour(item: KeypointItem, file: Path, size: Sequence[int], expected: Size) -> None:
    if tuple(size) != expected:
        raise DataError(
            f"{file} is not the size of its neighbour {item.files[0].name}. Replace or remove it."
        )
