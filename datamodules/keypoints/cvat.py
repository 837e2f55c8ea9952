"""Reads CVAT's XML 1.1, for images and for video."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from taskzoo.datamodules.keypoints.context import Context
from taskzoo.datamodules.keypoints.figures import Figure, LabelledImage, box_between, gather_loose
from taskzoo.datamodules.keypoints.frames import ImageFinder
from taskzoo.datamodules.keypoints.label_places import in_usual_places
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.datamodules.keypoints.values import composed, stated_size
from taskzoo.errors import DataError
from taskzoo.io.files import relative_name, unreadable
from taskzoo.io.limits import check_label_bytes
from taskzoo.io.text import parse_number

NO_GROUP = ("", "0")


class Shape(NamedTuple):
    """An element, with the label and group that it has itself or from its track."""

    element: Element
    label: str
    group: str


class Frame(NamedTuple):
    name: str
    shapes: list[Shape]
    attributes: dict[str, str]  # among them the size and the subset
    video: str | None = None


def find_exports(finder: ImageFinder) -> list[Path]:
    """Return the XML files that are CVAT's. Pascal VOC's, whose root is `annotation`, are not."""
    return [file for file in in_usual_places(finder.root, ".xml") if _root_tag(file) in ("annotations", None)]


def _root_tag(file: Path) -> str | None:
    """None for a file that cannot be parsed, so that reading it says why."""
    try:
        with file.open("rb") as stream:
            return str(next(ElementTree.iterparse(stream, ["start"]))[1].tag)
    except (ElementTree.ParseError, LookupError, OSError, ValueError):
        return None


def read_exports(files: list[Path], context: Context) -> dict[str, list[LabelledImage]]:
    """Return the images of each split, which an image's subset or its file's name gives."""
    splits = defaultdict(list)
    for file in files:
        root = _parse(file)
        _read_order(root, context)
        frames = [*map(_still, root.findall("image")), *_video_frames(root, file)]
        context.finder.expect(frame.name for frame in frames)
        for frame in (each for each in frames if each.shapes):
            place = f"{file}, image {frame.name}"
            subset = frame.attributes.get("subset", "")
            folders = [file.parent / "images" / subset, file.parent / "images", file.parent]
            try:
                figures = _figures(frame.shapes, context)
                image = context.finder.find(frame.name, folders)
                labelled = LabelledImage(
                    place, image, figures, stated_size(frame.attributes), video=frame.video
                )
            except DataError as error:
                context.report(DataError(f"{place}: {error}"))
                continue
            split = context.split_names.of_labels(f"{subset}/{relative_name(file, context.finder.root)}")
            splits[split or "train"].append(labelled)
    return splits


def _parse(file: Path) -> Element:
    try:
        check_label_bytes(file, file.stat().st_size)
        root = ElementTree.parse(file).getroot()
    except OSError as error:
        raise unreadable(file, error) from None
    except DataError:
        raise
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise DataError(f"{file}: it is cut off, or is not valid XML ({error}). Export it again.") from None
    if root.tag != "annotations":
        raise DataError(f"{file}: its root element is {root.tag}, so it is no export in CVAT 1.1.")
    return root


def _read_order(root: Element, context: Context) -> None:
    """Give the keypoints that are used the order in which the task lists them."""
    used = {each.get("label") for each in root.iter() if each.tag in ("points", "polyline")}
    used |= {track.get("label") for track in root.iter("track") if track.find("points") is not None}
    for label in root.iterfind("meta//labels/label"):
        if (name := label.findtext("name")) and name in used:
            context.schema.add(composed(name))


def _still(image: Element) -> Frame:
    shapes = [Shape(each, each.get("label", ""), each.get("group_id", "")) for each in image]
    return Frame(image.get("name", ""), shapes, image.attrib)


def _video_frames(root: Element, file: Path) -> Iterator[Frame]:
    """Yield the frames that tracks have shapes on, under the names that CVAT saves them with."""
    by_frame = defaultdict(list)
    for track in root.findall("track"):
        for element in track:
            shape = Shape(element, track.get("label", ""), track.get("group_id", ""))
            by_frame[element.get("frame", "")].append(shape)
    size = {side: root.findtext(f"meta//original_size/{side}", "") for side in ("height", "width")}
    for number, shapes in by_frame.items():
        if shown := [shape for shape in shapes if not _is_outside(shape.element)]:
            yield Frame(f"frame_{number:0>6}", shown, size, f"video {file.parent.name}/{file.stem}")


def _is_outside(element: Element) -> bool:
    return element.get("outside", "0").strip().lower() in ("1", "true")


def _figures(shapes: Iterable[Shape], context: Context) -> list[Figure]:
    """A skeleton is one object, and so are the shapes of a group."""
    groups: dict[object, Figure] = defaultdict(Figure)
    loose = Figure()
    loose_boxes = []
    for element, label, group in (shape for shape in shapes if not _is_outside(shape.element)):
        is_loose = group in NO_GROUP
        if element.tag == "skeleton":
            figure = groups[element if is_loose else group]
            figure.category = label
            for point in (each for each in element.findall("points") if not _is_outside(each)):
                figure.add(point.get("label", ""), _positions(point))
        elif element.tag == "polyline":
            (loose if is_loose else groups[group]).add(label, _positions(element))
        elif element.tag == "points":
            positions = _positions(element)
            if len(positions) > 1:
                context.notes.guess(
                    "Shapes of several points get their label and a number from 1: {some}.", label
                )
            for number, position in enumerate(positions, 1):
                name = f"{label}-{number}" if len(positions) > 1 else label
                (loose if is_loose else groups[group]).add(name, position[None])
        elif element.tag == "box":
            corners = [parse_number(element.get(key, ""), key) for key in ("xtl", "ytl", "xbr", "ybr")]
            box = box_between(np.reshape(corners, (2, 2)))
            if is_loose:
                loose_boxes.append(box)
            else:
                groups[group].box = box
        else:
            context.notes.warn("Shapes that are no points, lines or boxes are left out: {some}.", element.tag)
    return gather_loose(list(groups.values()), loose, loose_boxes, context.notes)


def _positions(element: Element) -> Array:
    pairs = [pair.split(",") for pair in element.get("points", "").split(";")]
    if any(len(pair) != 2 for pair in pairs):
        raise DataError(f"the points of {element.get('label', element.tag)} must be written as x,y;x,y.")
    return np.array([[parse_number(value, "points") for value in pair] for pair in pairs])
