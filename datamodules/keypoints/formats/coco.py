"""Reads COCO keypoint JSON, as COCO, CVAT and most labelling tools lay it out."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from taskzoo.datamodules.keypoints.formats.coco_objects import Entry, ObjectReader
from taskzoo.datamodules.keypoints.formats.context import Context
from taskzoo.datamodules.keypoints.formats.sketch import turned_box
from taskzoo.datamodules.keypoints.formats.values import fields, numbers, sequence, stated_size, text
from taskzoo.datamodules.keypoints.frames import source_of, stated_video
from taskzoo.datamodules.keypoints.labels import Annotation, KeypointItem, Labels
from taskzoo.datamodules.keypoints.notes import Notes
from taskzoo.errors import DataError
from taskzoo.io.files import natural_key


def is_coco(contents: Any) -> bool:
    """Tell whether parsed JSON is laid out as COCO's files are."""
    return isinstance(contents, dict) and {"images", "annotations"} <= {key.lower() for key in contents}


def lacks_keypoints(contents: Any) -> bool:
    """Tell whether a COCO file has only boxes, outlines or captions. A malformed one is left to `read_coco`."""
    try:
        entries = sequence(fields(contents, "")["annotations"], "")
        return not any(fields(each, "").get("keypoints") for each in entries)
    except DataError:
        return False


def read_coco(file: Path, contents: Any, context: Context, unlabelled: bool = False) -> list[KeypointItem]:
    """Return an item for each object with keypoints, or with `unlabelled` for each box."""
    finder = context.finder
    # The keypoints of boxes to predict in are not used, so nothing is said about them.
    keypoint_notes = Notes() if unlabelled else context.notes
    try:
        top = fields(contents, "the file")
        if not is_coco(top):
            raise DataError('it lacks "images" or "annotations", so it is no COCO file.')
        images = _by_id(top["images"], "images")
        entries = [fields(each, "each annotation") for each in sequence(top["annotations"], "annotations")]
        categories = _by_id(top.get("categories"), "categories")
        reader = ObjectReader(categories, entries, keypoint_notes)
    except DataError as error:
        raise DataError(f"{file}: {error}") from None

    by_image = _by_image(file, entries, images, context)
    frames = {
        key: str(each.get("file_name", f"with id {key}")).replace("\\", "/") for key, each in images.items()
    }
    finder.expect(frames.values())
    subset = file.stem.rsplit("_", 1)[-1]
    folders = [file.parent, finder.root / subset, finder.root / "images" / subset, finder.root / "images"]
    items: list[KeypointItem] = []
    for rank, image_id in enumerate(sorted(by_image, key=natural_key)):
        image = images[image_id]
        frame = frames[image_id]
        objects = {}
        tracks = {}
        for position, entry in by_image[image_id]:
            number = str(entry.get("id", position))
            number += f"-{position}" if f"{frame}#{number}" in objects else ""
            name = f"{frame}#{number}"
            try:
                if context.uses_all_fields:
                    entry = _with_cvat_attributes(entry, name, keypoint_notes)
                    tracks[name] = None if entry.get("track_id") is None else str(entry["track_id"])
                objects[name] = reader.read(entry, (rank, position), name)
            except DataError as error:
                context.report(DataError(f"{file}, image {frame}, annotation {number}: {error}"))
        used = {
            name: each for name, each in objects.items() if _is_used(name, each, unlabelled, context.notes)
        }
        if not used:
            continue
        try:
            path = finder.find(text(image.get("file_name"), "file_name"), folders)
            size = stated_size(image)
        except DataError as error:
            context.report(DataError(f"{file}, image {frame}: {error}"))
            continue
        ignored = tuple(each for name, each in objects.items() if name not in used)
        source = source_of(path, finder.root, context.numbered)
        video = stated_video(path, image)
        in_image = [
            KeypointItem(
                name, source, (path,), {}, each, ignored, size, video=video, individual=tracks.get(name)
            )
            for name, each in used.items()
        ]
        items += in_image if unlabelled else _one_per_view(in_image, context)
    if unlabelled:
        boxless = (frame for key, frame in frames.items() if key not in by_image)
        context.notes.warn(
            "{count} image(s) of the COCO file have no box and are left out: {some}.", *boxless
        )
    used_names = (item.annotation.names for item in items if item.annotation)
    for names in dict.fromkeys([*reader.names.values(), *used_names]):
        for name in names:
            context.schema.add(name)
    for key, category in categories.items():
        for bone in _bones(category, reader.names[key]):
            context.schema.join(*bone)
    return items


def _with_cvat_attributes(entry: Entry, name: str, notes: Notes) -> Entry:
    """CVAT's export keeps an object's track and rotation apart, and whether it only interpolated the object."""
    if not isinstance(attributes := entry.get("attributes"), dict):
        return entry
    entry = {"track_id": attributes.get("track_id")} | entry
    if attributes.get("keyframe") is False and entry.pop("keypoints", None):
        notes.warn(
            "{count} annotation(s) were interpolated by CVAT, so their keypoints are no labels: {some}. If you have "
            "checked them, export the task as CVAT for images.",
            name,
        )
    if isinstance(degrees := attributes.get("rotation"), int | float) and 0 < abs(degrees) <= 360:
        box = numbers(entry.get("bbox"), "bbox")
        if len(box) == 4:
            entry["bbox"] = turned_box(box, degrees, box[:2] + box[2:] / 2).tolist()
    return entry


def _bones(category: Entry, names: tuple[str, ...]) -> list[list[str]]:
    """Return a category's skeleton by name. COCO counts from 1, but a file with a 0 in it counts from there."""
    stated = category.get("skeleton")
    bones = [each for each in stated if isinstance(each, list)] if isinstance(stated, list) else []
    first = 0 if any(0 in bone for bone in bones) else 1
    by_number = {str(number): name for number, name in enumerate(names, first)}
    return [[by_number.get(str(end), str(end)) for end in bone] for bone in bones]


def _by_id(entries: Any, what: str) -> dict[str, Entry]:
    found = {}
    for entry in (fields(each, f"each of its {what}") for each in sequence(entries, what)):
        key = text(entry.get("id"), f"the id of each of its {what}")
        if key in found:
            raise DataError(f"two {what} have the id {key}. Give each its own.")
        found[key] = entry
    return found


def _by_image(
    file: Path, entries: list[Entry], images: dict[str, Entry], context: Context
) -> dict[str, list[tuple[int, Entry]]]:
    """Return each image's annotations, with their places in the file."""
    found = defaultdict(list)
    for position, entry in enumerate(entries):
        stated = entry.get("image_id")
        is_id = isinstance(stated, str | int | float) and stated != ""
        if is_id and (key := text(stated, "image_id")) in images:
            found[key].append((position, entry))
        else:
            number = entry.get("id", position)
            context.report(DataError(f"{file}, annotation {number}: no image has its image_id."))
    return found


def _is_used(name: str, annotation: Annotation, unlabelled: bool, notes: Notes) -> bool:
    if annotation.crowd:
        notes.warn("{count} crowd annotation(s) are left out: {some}.", name)
        return False
    if not (unlabelled or annotation.is_labelled):
        notes.warn("{count} annotation(s) have no labelled keypoint and are left out: {some}.", name)
        return False
    return True


def _one_per_view(items: list[KeypointItem], context: Context) -> Iterator[KeypointItem]:
    """Join the objects of one image that a network could not tell apart, as their targets would contradict."""
    views = defaultdict(list)
    for item in items:
        assert item.annotation is not None
        box = item.annotation.box.tobytes() if item.annotation.has_extent else None
        views[box, frozenset(item.annotation.names)].append(item)
    for first, *others in views.values():
        if not others:
            yield first
            continue
        if context.listing_rules < 2:
            context.notes.warn(
                "{count} sample(s) have the same input as another, but other targets: {some}. A new run would "
                "join them.",
                first.name,
            )
            yield from (first, *others)
            continue
        context.notes.warn(
            "{count} sample(s) each hold several objects, because these share a box or have none: {some}. Any of "
            "the objects counts as the right answer, and OKS leaves them out. Give each its own bbox to part them.",
            first.name,
        )
        labels: Labels = {}
        for item in (first, *others):
            for name, strokes in item.all_labels().items():
                labels[name] = labels.get(name, ()) + strokes
        assert first.annotation is not None
        yield replace(first, labels=labels, annotation=first.annotation._replace(area=None))
