"""Reads CVAT's XML 1.1, for images and for video."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from taskzoo.datamodules.keypoints.formats import cvat_export
from taskzoo.datamodules.keypoints.formats.context import Context
from taskzoo.datamodules.keypoints.formats.cvat_export import Frame, Shape, is_keyframe, is_outside
from taskzoo.datamodules.keypoints.formats.figures import Figure, LabelledImage, box_between
from taskzoo.datamodules.keypoints.formats.image_finder import ImageFinder, in_usual_places
from taskzoo.datamodules.keypoints.formats.sketch import Sketch, turned_box
from taskzoo.datamodules.keypoints.formats.values import composed, stated_size
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.errors import DataError
from taskzoo.io.files import relative_name
from taskzoo.io.text import parse_number

#: The labels name a video's frames without one.
FRAME_SUFFIXES = ("", ".PNG", ".png", ".jpg", ".jpeg")
KEYPOINT_TAGS = ("points", "polyline", "skeleton")


class Keypoint(NamedTuple):
    name: str
    points: Array
    is_placed: bool  # in this frame, and not interpolated


def find_exports(finder: ImageFinder) -> list[Path]:
    """Return the XML files that are CVAT's. Pascal VOC's, whose root is `annotation`, are not."""
    files = in_usual_places(finder.root, ".xml")
    return [file for file in files if cvat_export.root_tag(file) in ("annotations", None)]


def read_exports(files: list[Path], context: Context) -> dict[str, list[LabelledImage]]:
    """Return the images of each split, which a subset or the file's name gives."""
    roots = {file: cvat_export.parse(file) for file in files}
    for root in () if context.uses_all_fields else roots.values():
        cvat_export.drop_later_fields(root)
    frames = {file: cvat_export.frames_of(root, file) for file, root in roots.items()}
    shapes = [shape for each in frames.values() for frame in each for shape in frame.shapes]
    naming = Naming.of(shapes) if context.uses_all_fields else Naming({})
    splits = defaultdict(list)
    for file, root in roots.items():
        naming.add_to_schema(root, context)
        context.finder.expect(image.get("name", "") for image in root.findall("image"))
        own_name = relative_name(file, context.finder.root)
        subsets = {frame.subset for frame in frames[file]}
        for frame in frames[file]:
            place = f"{file}, image {_with_subset(frame)}"
            name = _with_subset(frame) + (f" in {own_name}" if len(files) > 1 else "")
            try:
                figures = _figures(frame, name, naming, context)
                if figures is None:
                    continue
                image = _find(file, frame, subsets, context.finder)
                image = image._replace(place=place, figures=figures, size=stated_size(frame.size))
            except DataError as error:
                context.report(DataError(f"{place}: {error}"))
                continue
            # A task that is exported alone is meant to be used, whatever part of its project it is.
            subset = frame.subset or (frame.task.subset if len(files) > 1 else "")
            split = context.split_names.of_labels(f"{subset}/{own_name}")
            if subset and not split and len(subsets) > 1:
                context.notes.guess("The subset(s) {some} name no split, so they are trained on.", subset)
            splits[split or "train"].append(image)
    return splits


@dataclass(frozen=True)
class Naming:
    """What the keypoints are called, which only all shapes together show."""

    counts: dict[str, int]  # how many points most shapes of each label have
    #: All skeletons, if two that differ use one name, as they do when CVAT numbers their points.
    prefixes: tuple[str, ...] = ()

    @classmethod
    def of(cls, shapes: Iterable[Shape]) -> "Naming":
        counts: dict[str, Counter[int]] = defaultdict(Counter)
        skeletons: dict[str, set[str | None]] = defaultdict(set)
        for element, label, *_ in shapes:
            if element.tag == "points" and is_keyframe(element):
                counts[label][element.get("points", "").count(";") + 1] += 1
            elif element.tag == "skeleton":
                skeletons[label] |= {point.get("label") for point in element.findall("points")}
        usual = {
            label: max(sorted(each, reverse=True), key=each.__getitem__) for label, each in counts.items()
        }
        clash = any(one != other and one & other for one, other in combinations(skeletons.values(), 2))
        return cls(usual, tuple(skeletons) if clash else ())

    def check_count(self, label: str, count: int) -> None:
        if count != (usual := self.counts.get(label, count)):
            raise DataError(
                f"its shape {label} has {count} point(s) where most have {usual}, so their order does not say which "
                "is which. Give it as many, or label with a skeleton."
            )

    def in_skeleton(self, skeleton: str | None, name: str) -> str:
        return f"{skeleton}-{name}" if name and skeleton in self.prefixes else name

    def add_to_schema(self, root: Element, context: Context) -> None:
        """Add the keypoints that are used, in the order in which the task lists them, and their skeletons."""
        used = {each.get("label") for each in root.iter() if each.tag in ("points", "polyline")}
        used |= {track.get("label") for track in root.iter("track") if track.find("points") is not None}
        labels = [(each.findtext("name", ""), each) for each in root.iterfind("meta//labels/label")]
        for name, label in labels:
            parent = label.findtext("parent")
            if not name or name not in used or (parent and self.prefixes and parent not in self.prefixes):
                continue
            names = [self.in_skeleton(parent, name)] if parent else _numbered(name, self.counts.get(name, 1))
            for each in names:
                context.schema.add(composed(each))
        for name, label in labels:
            for ends in cvat_export.edges_of(label):
                context.schema.join(*(composed(self.in_skeleton(name, end)) for end in ends))
        context.notes.guess(
            "{count} skeletons differ but share names, so each keypoint's starts with its skeleton's: {some}.",
            *self.prefixes,
        )


def _numbered(label: str, count: int) -> list[str]:
    return [label] if count == 1 else [f"{label}-{number + 1}" for number in range(count)]


def _with_subset(frame: Frame) -> str:
    return f"{frame.subset}/{frame.name}" if frame.subset else frame.name


def _find(file: Path, frame: Frame, subsets: set[str], finder: ImageFinder) -> LabelledImage:
    """Return the frame's exported image, or else its place in the task's video, still without figures."""
    task = frame.task
    video = None
    if task.is_video or frame.number is not None:
        video = f"video {file.parent.name}/{file.stem}{task.id and f', task {task.id}'}"
    folders = [file.parent / "images" / frame.subset, file.parent / "images", file.parent]
    for folder in folders:
        for suffix in FRAME_SUFFIXES:
            if os.path.isfile(os.path.join(folder, frame.name + suffix)):
                return LabelledImage("", folder / (frame.name + suffix), [], video=video)
    try:
        image = finder.find(frame.name if os.path.isfile(finder.root / frame.name) else _with_subset(frame))
    except DataError as error:
        if frame.number is not None and not task.is_video:
            raise DataError(f"{error} A task of images must be exported as CVAT for images.") from None
        if frame.number is None or not task.source:
            raise
        return _in_video(file, frame, finder)
    above = set(relative_name(image, finder.root).split("/")[:-1])
    if frame.subset not in above and above & subsets:
        raise DataError(f"there is no such image in the subset {frame.subset}. Add it, or remove its labels.")
    return LabelledImage("", image, [], video=video)


def _in_video(file: Path, frame: Frame, finder: ImageFinder) -> LabelledImage:
    try:
        video = finder.find(frame.task.source, [file.parent], "video")
    except DataError as error:
        raise DataError(f"it was exported without its image, from {frame.task.source}, and {error}") from None
    name = relative_name(video, finder.root)
    return LabelledImage("", video, [], video=name, frame=frame.number, labels_file=file)


def _figures(frame: Frame, name: str, naming: Naming, context: Context) -> list[Figure] | None:
    """Return the frame's objects, or None if all its keypoints are interpolated."""
    sketch = Sketch(name, context)
    placed: set[str] = set()
    interpolated = []
    for shape in frame.shapes:
        if shape.element.tag == "box":  # also an interpolated one, which only frames its object
            sketch.add_box(shape.group, _box(shape.element), shape.label, shape.individual)
        elif shape.element.tag in KEYPOINT_TAGS:
            keypoints = _keypoints(shape, naming, context)
            _draw(shape, keypoints, sketch)
            placed.update(each.name for each in keypoints if each.is_placed)
            if not all(each.is_placed for each in keypoints):
                interpolated.append((shape, keypoints))
        else:
            context.notes.warn(
                "Shapes that are no points, lines or boxes are left out: {some}.", shape.element.tag
            )
    if interpolated:
        context.notes.warn(
            "{count} frame(s) have keypoints that CVAT interpolated, which are no labels: {some}. If you have "
            "checked them, export the task as CVAT for images.",
            name,
        )
    # An interpolated object beside a labelled one of its kind must not pass for background.
    unlabelled = [
        Figure(box=box_between(np.concatenate([each.points for each in keypoints])), category=shape.label)
        for shape, keypoints in interpolated
        if len(keypoints) > 1
        and not any(each.is_placed for each in keypoints)
        and any(each.name in placed for each in keypoints)
    ]
    return None if interpolated and not placed else sketch.figures() + unlabelled


def _draw(shape: Shape, keypoints: list[Keypoint], sketch: Sketch) -> None:
    """A skeleton is one object, and so are the shapes of a group."""
    is_skeleton = shape.element.tag == "skeleton"
    if not (is_skeleton or shape.group or any(each.is_placed for each in keypoints)):
        return
    figure = sketch.figure(shape.group or (shape.element if is_skeleton else None))
    figure.category = shape.label if is_skeleton else figure.category
    if is_skeleton or shape.group or len(keypoints) > 1:
        figure.individual = figure.individual or shape.individual
    for name, points, is_placed in keypoints:
        if is_placed:
            figure.add(name, points)
        else:
            figure.rough.append(points)
    if figure.labels and shape.is_automatic:
        sketch.context.notes.warn(
            "{count} image(s) have keypoints that a model drew and nobody moved, which count as labels: {some}.",
            sketch.name,
        )


def _keypoints(shape: Shape, naming: Naming, context: Context) -> list[Keypoint]:
    element, label, *_ = shape
    is_placed = is_keyframe(element)
    if element.tag == "skeleton":  # each of its points has keyframes of its own
        return [
            Keypoint(
                naming.in_skeleton(label, each.get("label", "")),
                _positions(each),
                is_keyframe(each, is_placed),
            )
            for each in element.findall("points")
            if not is_outside(each)
        ]
    positions = _positions(element)
    if element.tag == "polyline":
        return [Keypoint(label, positions, is_placed)]
    if len(positions) > 1:
        context.notes.guess("Shapes of several points get their label and a number from 1: {some}.", label)
    if is_placed:
        naming.check_count(label, len(positions))
    names = _numbered(label, len(positions))
    return [
        Keypoint(name, position[None], is_placed) for name, position in zip(names, positions, strict=True)
    ]


def _box(element: Element) -> Array:
    """A box turns about its centre."""
    values = [parse_number(element.get(key, ""), key) for key in ("xtl", "ytl", "xbr", "ybr")]
    box = box_between(np.reshape(values, (2, 2)))
    return turned_box(box, parse_number(element.get("rotation", 0), "rotation"), box[:2] + box[2:] / 2)


def _positions(element: Element) -> Array:
    pairs = [pair.split(",") for pair in element.get("points", "").split(";")]
    if any(len(pair) != 2 for pair in pairs):
        raise DataError(f"the points of {element.get('label', element.tag)} must be written as x,y;x,y.")
    return np.array([[parse_number(value, "points") for value in pair] for pair in pairs])
