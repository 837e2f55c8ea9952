"""Makes items of what an annotation tool says about its images, whichever tool that is."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from taskzoo.datamodules.keypoints.formats.context import Context
from taskzoo.datamodules.keypoints.formats.values import composed
from taskzoo.datamodules.keypoints.frames import source_of, stated_video
from taskzoo.datamodules.keypoints.labels import (
    BOX_FILL,
    Annotation,
    Array,
    KeypointItem,
    Labels,
    Stroke,
    box_around,
    frame_name,
    positions_of,
)
from taskzoo.errors import DataError
from taskzoo.io.files import relative_name

FARTHEST = 1e9


@dataclass(eq=False)
class Figure:
    """One animal, person or object, in our pixel convention. With only a box, it is in the image but is no sample."""

    labels: Labels = field(default_factory=dict)
    box: Array | None = None  # x, y, width, height
    category: str = "object"
    individual: str | None = None
    #: Positions of its keypoints that are no labels, such as interpolated ones. They still show its extent.
    rough: list[Array] = field(default_factory=list)

    def add(self, name: str, points: Array) -> None:
        """Add a point (1 x 2), or the corners of a line, which stays straight between them."""
        if (
            points.ndim != 2
            or points.shape[1] != 2
            or not len(points)
            or not (np.abs(points) < FARTHEST).all()
        ):
            raise DataError(f"keypoint {name} needs a finite x and y.")
        if not name:
            raise DataError("a keypoint has no name.")
        straight = (True,) * len(points) if len(points) > 1 else None
        name = composed(name)
        self.labels[name] = (*self.labels.get(name, ()), Stroke(points, straight))


class LabelledImage(NamedTuple):
    """An image with its figures. `place` names the file and the entry, for messages."""

    place: str
    file: Path
    figures: list[Figure]
    size: tuple[int, int] | None = None  # height and width, if the labels state them
    labelled_as: str | None = "upright"
    video: str | None = None
    frame: int | None = None  # this and `dataset` as in KeypointItem
    dataset: str | None = None
    labels_file: Path | None = None  # of a frame, since several may share out one video

    def name(self, root: Path) -> str:
        return relative_name(self.file, root) if self.frame is None else frame_name(self.video, self.frame)


def box_between(corners: Array) -> Array:
    """Return the box around corners that a file states."""
    if not (np.abs(corners) < FARTHEST).all():
        raise DataError("a box needs finite corners.")
    return box_around(corners)


def make_items(splits: dict[str, list[LabelledImage]], context: Context) -> dict[str, list[KeypointItem]]:
    """Return an item for each figure. They get boxes only if some figure has one, or shares its image."""
    splits = {split: _labelled_once(images, context) for split, images in splits.items()}
    everything = [image for images in splits.values() for image in images]
    for image in everything:
        _add_to_schema(image, context)
    has_objects = any(len(image.figures) > 1 or image.figures[0].box is not None for image in everything)
    return {
        split: [
            item for rank, image in enumerate(images) for item in _items(image, rank, has_objects, context)
        ]
        for split, images in splits.items()
    }


def _labelled_once(images: list[LabelledImage], context: Context) -> list[LabelledImage]:
    """Keep the figures that have a label, and the images that have such figures in a single entry."""
    first_of: dict[str, LabelledImage] = {}
    disputed = set()
    for image in images:
        figures = [figure for figure in image.figures if figure.labels]
        name = image.name(context.finder.root)
        if figures and context.uses_all_fields:
            figures += [figure for figure in image.figures if not figure.labels and figure.box is not None]
        if not figures:
            context.notes.warn("{count} image(s) have no labelled keypoint and are left out: {some}.", name)
        elif (first := first_of.get(name)) is None:
            first_of[name] = image._replace(figures=figures)
        else:
            disputed.add(name)
            context.report(
                DataError(f"{image.place}: {image.file} is also labelled in {first.place}. Keep one.")
            )
    return [image for name, image in first_of.items() if name not in disputed]


def _add_to_schema(image: LabelledImage, context: Context) -> None:
    for figure in image.figures:
        for name, strokes in figure.labels.items():
            context.schema.add(name, curve=any(len(stroke.points) > 1 for stroke in strokes))
            if len(strokes) > 1:
                context.notes.warn(
                    "{count} keypoint(s) are labelled more than once in one object, so any of their positions "
                    "counts as the right answer: {some}. To part several objects, group each one's points.",
                    f"{name} in {image.name(context.finder.root)}",
                )


def _items(image: LabelledImage, rank: int, has_objects: bool, context: Context) -> list[KeypointItem]:
    frame = image.name(context.finder.root)
    ignored = tuple(
        _annotation(figure, (rank, number), frame, context)
        for number, figure in enumerate(image.figures)
        if not figure.labels
    )
    items = []
    for number, figure in enumerate(each for each in image.figures if each.labels):
        is_object = has_objects and any(figure.labels.values())  # and no frame that is marked as empty
        name = f"{frame}#{number + 1}" if is_object else frame
        item = KeypointItem(
            name,
            source_of(image.file, context.finder.root, context.numbered),
            (image.file, image.labels_file) if image.labels_file else (image.file,),
            figure.labels,
            _annotation(figure, (rank, number), name, context) if is_object else None,
            ignored,
            labelled_size=image.size,
            labelled_as=image.labelled_as,
            video=image.video or stated_video(image.file, {}),
            individual=figure.individual,
            frame=image.frame,
            dataset=image.dataset,
        )
        items.append(item)
    return items


def _annotation(figure: Figure, order: tuple[int, int], name: str, context: Context) -> Annotation:
    names = tuple(each for each in context.schema.names if each not in context.schema.curves)
    points = np.full((len(names), 2), np.nan)
    for row, keypoint in zip(points, names, strict=True):
        if keypoint in figure.labels:
            row[:] = figure.labels[keypoint][0].points[0]
    if figure.box is not None:
        area = BOX_FILL * float(figure.box[2] * figure.box[3])
        return Annotation(order, figure.category, names, points, figure.box, area or None)
    if not context.finds_animals:  # which need no boxes
        context.notes.guess(
            "{count} object(s) have no box, so the box of their keypoints is used: {some}.", name
        )
    box = box_between(np.concatenate([positions_of(figure.labels), *figure.rough]))
    return Annotation(order, figure.category, names, points, box, None, has_own_box=False)
