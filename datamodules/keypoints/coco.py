"""Reads COCO keypoint JSON, as COCO, CVAT and most labelling tools lay it out."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from taskzoo.datamodules.keypoints.frames import ImageFinder, video_of
from taskzoo.datamodules.keypoints.labels import Annotation, Array, KeypointItem, Schema
from taskzoo.datamodules.keypoints.values import fields, numbers, sequence, stated_size, text
from taskzoo.errors import DataError, Report
from taskzoo.io.files import list_folders, natural_key

SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_WORDS |= dict.fromkeys(("val", "valid", "validation"), "val")


def is_coco(contents: Any) -> bool:
    return isinstance(contents, dict) and {"images", "annotations"} <= {key.lower() for key in contents}


def find_coco_files(root: Path) -> dict[str, list[Path]]:
    """Return the JSON files that may hold each split, going by their names and their folders' names."""
    folders = [
        root,
        *(each for each in list_folders(root) if each.name.lower() in ("annotations", *SPLIT_WORDS)),
    ]
    files = [file for folder in folders for file in sorted(folder.glob("[!.]*.[jJ][sS][oO][nN]"))]
    # COCO's own download also holds captions and instances, which are large.
    files = [file for file in files if "keypoint" in file.name.lower()] or files
    found = defaultdict(list)
    for file in files:
        words = re.findall("[a-z]+", str(file.relative_to(root)).lower())
        found[next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), "train")].append(file)
    return dict(found)


def read_coco(
    file: Path,
    contents: Any,
    finder: ImageFinder,
    schema: Schema,
    report: Report,
    numbered: bool = False,
    unlabelled: bool = False,
) -> list[KeypointItem]:
    """Return an item for each object with keypoints, or with `unlabelled` for each box."""
    try:
        top = fields(contents, "the file")
        if not is_coco(top):
            raise DataError('it lacks "images" or "annotations", so it is no COCO file.')
        images = _by_id(top["images"], "images")
        categories = _read_categories(_by_id(top.get("categories"), "categories"))
        entries = [fields(each, "each annotation") for each in sequence(top["annotations"], "annotations")]
    except DataError as error:
        raise DataError(f"{file}: {error}") from None

    by_image = defaultdict(list)
    for position, entry in enumerate(entries):
        image_id = entry.get("image_id")
        if (
            isinstance(image_id, str | int | float)
            and image_id != ""
            and text(image_id, "image_id") in images
        ):
            by_image[text(image_id, "image_id")].append((position, entry))
        else:
            report(DataError(f"{file}, annotation {entry.get('id', position)}: no image has its image_id."))

    subset = file.stem.rsplit("_", 1)[-1]
    folders = [file.parent, finder.root / subset, finder.root / "images" / subset, finder.root / "images"]
    items = []
    for rank, image_id in enumerate(sorted(by_image, key=natural_key)):
        image = images[image_id]
        annotations = {}
        frame = str(image.get("file_name", f"with id {image_id}")).replace("\\", "/")
        for position, entry in by_image[image_id]:
            number = str(entry.get("id", position))
            number += f"-{position}" if number in annotations else ""
            try:
                annotations[number] = _read_annotation(entry, categories, (rank, position))
            except DataError as error:
                report(DataError(f"{file}, image {frame}, annotation {number}: {error}"))
        used = {
            number: each
            for number, each in annotations.items()
            if not each.crowd and (unlabelled or not np.isnan(each.points).all())
        }
        if not used:
            continue
        try:
            path = finder.find(text(image.get("file_name"), "file_name"), folders)
            size = stated_size(image)
        except DataError as error:
            report(DataError(f"{file}, image {frame}: {error}"))
            continue
        ignored = tuple(each for number, each in annotations.items() if number not in used)
        source = video_of(path, finder.root, numbered)
        for number, annotation in used.items():
            items.append(KeypointItem(f"{frame}#{number}", source, (path,), {}, annotation, ignored, size))
    for names in dict.fromkeys(
        [*categories.values(), *(item.annotation.names for item in items if item.annotation)]
    ):
        for name in names:
            schema.add(name)
    return items


def _by_id(entries: Any, what: str) -> dict[str, dict[str, Any]]:
    found = {}
    for entry in (fields(each, f"each of its {what}") for each in sequence(entries, what)):
        key = text(entry.get("id"), f"the id of each of its {what}")
        if key in found:
            raise DataError(f"two {what} have the id {key}. Give each its own.")
        found[key] = entry
    return found


def _read_categories(categories: dict[str, dict[str, Any]]) -> dict[str, tuple[str, ...]]:
    """Return each category's keypoint names. Where the lists differ, each name starts with its category's."""
    names = {}
    for key, category in categories.items():
        listed = sequence(category.get("keypoints"), f"the keypoints of category {key}")
        names[key] = tuple(text(name, f"each keypoint name of category {key}") for name in listed)
        if len(set(names[key])) < len(listed):
            raise DataError(f"category {key} names a keypoint twice. Give each its own name.")
    if len({frozenset(each) for each in names.values() if each}) > 1:
        prefixes = {key: category.get("name", key) for key, category in categories.items()}
        return {key: tuple(f"{prefixes[key]}-{name}" for name in each) for key, each in names.items()}
    return names


def _read_annotation(
    entry: dict[str, Any], categories: dict[str, tuple[str, ...]], order: tuple[int, int]
) -> Annotation:
    category = text(entry.get("category_id", next(iter(categories), 1)), "category_id")
    if categories and category not in categories:
        raise DataError(f"no category has its category_id, {category}.")
    values = numbers(entry.get("keypoints"), "keypoints")
    names = categories.get(category) or tuple(str(number + 1) for number in range(len(values) // 3))
    if len(values) not in (0, 3 * len(names)):
        missing = (
            f", so it stops at keypoint {names[len(values) // 3]}" if len(values) < 3 * len(names) else ""
        )
        raise DataError(
            f"it has {len(values)} keypoint values{missing}. Give x, y and v for each of {len(names)}."
        )
    triples = values.reshape(-1, 3) if len(values) else np.zeros((len(names), 3))
    labelled = triples[:, 2] > 0
    broken = ~(triples[:, 2] >= 0) | (labelled & ~np.isfinite(triples).all(1))
    if broken.any():
        raise DataError(f"keypoint {names[broken.argmax()]} needs a finite x and y, and v of 0, 1 or 2.")
    box = _read_box(entry, triples[labelled, :2])
    area = numbers(entry.get("area"), "area")
    return Annotation(
        order,
        category,
        names,
        np.where(labelled[:, None], triples[:, :2], np.nan),
        box,
        float(area[0] if len(area) and 0 < area[0] < np.inf else box[2] * box[3]),
        crowd=bool(numbers(entry.get("iscrowd"), "iscrowd").any()),
    )


def _read_box(entry: dict[str, Any], points: Array) -> Array:
    """Return the object's box, or its points' if it has none. A box may have no extent."""
    box = numbers(entry.get("bbox"), "bbox")
    if len(box) not in (0, 4) or not (np.abs(box) < 1e9).all() or (box[2:] < 0).any():
        raise DataError("its bbox must be x, y, width and height, with no negative size.")
    if len(box) and box[2:].any():
        return box
    return (
        np.concatenate([points.min(0), np.ptp(points, axis=0)]).clip(-1e9, 1e9)
        if len(points)
        else np.zeros(4)
    )
