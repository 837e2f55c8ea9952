"""Reads the annotations of a COCO file: each object's category, keypoints, box and area."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from taskzoo.datamodules.keypoints.formats.values import numbers, sequence, text
from taskzoo.datamodules.keypoints.labels import BOX_FILL, Annotation, Array, box_around
from taskzoo.datamodules.keypoints.notes import Notes
from taskzoo.errors import DataError

Entry = dict[str, Any]

#: An area below this share of its box is a placeholder. Even a hair across its box covers more.
LEAST_FILL = 1e-3
#: From this many different boxes on, one area for all of them is a placeholder.
BOXES_FOR_ONE_AREA = 3
WHOLE_BODY_FIELDS = frozenset({"foot_kpts", "face_kpts", "lefthand_kpts", "righthand_kpts"})


class ObjectReader:
    """Reads one file's annotations, given what only all of them together show."""

    def __init__(self, categories: dict[str, Entry], entries: Sequence[Entry], notes: Notes) -> None:
        self.notes = notes
        #: The keypoints of each category, by its id.
        self.names = _keypoint_names(categories, notes)
        self._titles = {key: str(category.get("name", key)) for key, category in categories.items()}
        self._value_counts = defaultdict(set)
        for entry in entries:
            with suppress(DataError):  # `read` reports it, with its place
                if count := len(_flattened(entry.get("keypoints"))):
                    self._value_counts[self._category(entry)].add(count)
        self._has_one_area = _has_one_area(entries)

    def read(self, entry: Entry, order: tuple[int, int], place: str) -> Annotation:
        """Return one annotation, which the notes call `place`."""
        category = self._category(entry)
        names, points = self._points(entry, category, place)
        labelled = points[~np.isnan(points[:, 0])]
        stated = _stated_box(entry)
        box = self._box_around(labelled, place) if stated is None else stated
        is_crowd = bool(numbers(entry.get("iscrowd"), "iscrowd").any())
        area = self._area(entry, box, place, is_scored=len(labelled) > 0 and not is_crowd)
        if not WHOLE_BODY_FIELDS.isdisjoint(entry):
            self.notes.warn(
                "{count} annotation(s) have foot_kpts, face_kpts or hand_kpts fields, which are not read: {some}. "
                "To use them, append them to keypoints, and their names to the category's.",
                place,
            )
        return Annotation(order, category, names, points, box, area, is_crowd, has_own_box=stated is not None)

    def _category(self, entry: Entry) -> str:
        if "category_id" not in entry:
            candidates = [key for key, names in self.names.items() if names] or list(self.names) or ["1"]
            if len(candidates) > 1:
                raise DataError("it has no category_id, and the file has several categories. Give it one.")
            return candidates[0]
        category = text(entry["category_id"], "category_id")
        if self.names and category not in self.names:
            raise DataError(f"no category has its category_id, {category}.")
        return category

    def _points(self, entry: Entry, category: str, place: str) -> tuple[tuple[str, ...], Array]:
        """Return the object's keypoint names, and a position for each that is NaN where it is unlabelled."""
        values = numbers(_flattened(entry.get("keypoints")), "keypoints")
        count = len(values) // 3
        names = self.names.get(category) or tuple(str(number + 1) for number in range(count))
        if count and not self.names.get(category):
            self.notes.guess(
                "The keypoints of {count} category(ies) have no names, so they are numbered from 1: {some}.",
                self._titles.get(category, category),
            )
        if len(values) not in (0, 3 * len(names)):
            self._allow_spare_names(values, names, category)
        triples = np.zeros((len(names), 3))
        triples[:count] = values.reshape(-1, 3)
        labelled = triples[:, 2] > 0
        broken = ~(triples[:, 2] >= 0) | (labelled & ~np.isfinite(triples).all(1))
        if broken.any():
            raise DataError(f"keypoint {names[broken.argmax()]} needs a finite x and y, and v of 0, 1 or 2.")
        if (triples[~labelled, :2] > 0).any():
            self.notes.warn(
                "{count} annotation(s) have keypoints with a position but v=0, which count as unlabelled: {some}.",
                place,
            )
        return names, np.where(labelled[:, None], triples[:, :2], np.nan)

    def _allow_spare_names(self, values: Array, names: tuple[str, ...], category: str) -> None:
        """Refuse a wrong count of values, unless the category's last names are unused by all its annotations."""
        count = len(values) // 3
        is_short = count < len(names)
        # If the counts differed, hidden points could be missing from the middle. Other v's could be coordinates.
        is_regular = len(self._value_counts[category]) == 1 and np.isin(values[2::3], (0, 1, 2)).all()
        if len(values) % 3 or not (is_short and is_regular):
            missing = f", so it stops at keypoint {names[count]}" if is_short else ""
            raise DataError(
                f"it has {len(values)} keypoint values{missing}. Give x, y and v for each of {len(names)}."
            )
        self.notes.guess(
            "The annotations have values for fewer keypoints than their category names, so they are taken for "
            "the first ones. That leaves {count} unlabelled: {some}.",
            *names[count:],
        )

    def _box_around(self, points: Array, place: str) -> Array:
        """Return the box of an object's points, which may have no extent."""
        if not len(points):
            return np.zeros(4)
        if len(points) > 1:
            self.notes.guess(
                "{count} object(s) have no bbox, so the box of their keypoints is used: {some}.", place
            )
        return box_around(points).clip(-1e9, 1e9)

    def _area(self, entry: Entry, box: Array, place: str, is_scored: bool) -> float | None:
        stated = numbers(entry.get("area"), "area")
        of_box = float(box[2] * box[3])
        if len(stated) and max(1, LEAST_FILL * of_box) < stated[0] < np.inf and not self._has_one_area:
            return float(stated[0])
        if is_scored and of_box > 0:
            self.notes.guess(
                f"{{count}} object(s) have no area, or a placeholder for one, so OKS uses {BOX_FILL} of their box's: "
                "{some}.",
                place,
            )
        elif is_scored:
            self.notes.warn(
                "{count} object(s) have no area and no box with one, so OKS leaves them out: {some}.", place
            )
        return BOX_FILL * of_box or None


def _stated_box(entry: Entry) -> Array | None:
    box = numbers(entry.get("bbox"), "bbox")
    if len(box) not in (0, 4) or not (np.abs(box) < 1e9).all() or (box[2:] < 0).any():
        raise DataError("its bbox must be x, y, width and height, with no negative size.")
    return box if box[2:].any() else None


def _flattened(keypoints: Any) -> Any:
    """Return an annotation's keypoints as one list, also where they are written as [[x, y, v], ...]."""
    if not isinstance(keypoints, list):
        return numbers(keypoints, "keypoints").tolist()
    if not (keypoints and isinstance(keypoints[0], list)):
        return keypoints
    if not all(isinstance(each, list) and len(each) == 3 for each in keypoints):
        raise DataError("its keypoints are nested, but not each as [x, y, v]. Give three numbers for each.")
    return [value for each in keypoints for value in each]


def _has_one_area(entries: Sequence[Entry]) -> bool:
    """Tell whether objects of clearly different sizes all state the same area."""
    if any(entry.get("area") != entries[0].get("area") for entry in entries):
        return False
    sizes = set()
    for entry in entries:
        with suppress(DataError):
            box = numbers(entry.get("bbox"), "bbox").tolist()
            sizes |= {box[2] * box[3]} if len(box) == 4 else set()
    return len(sizes) >= BOXES_FOR_ONE_AREA and max(sizes) > 2 * min(sizes)


def _keypoint_names(categories: dict[str, Entry], notes: Notes) -> dict[str, tuple[str, ...]]:
    """Return each category's keypoint names. Where the lists differ, each name starts with its category's."""
    names = {}
    for key, category in categories.items():
        listed = sequence(category.get("keypoints"), f"the keypoints of category {key}")
        names[key] = tuple(text(name, f"each keypoint name of category {key}") for name in listed)
        if len(set(names[key])) < len(listed):
            raise DataError(f"category {key} names a keypoint twice. Give each its own name.")
    titles = {key: str(category.get("name", key)) for key, category in categories.items() if names[key]}
    if len({frozenset(names[key]) for key in titles}) > 1:
        notes.guess(
            "{count} categories list different keypoints, so each keypoint's name starts with its category's: {some}.",
            *titles.values(),
        )
        return {key: tuple(f"{titles[key]}-{name}" for name in each) for key, each in names.items()}
    if len(titles) > 1:
        notes.guess(
            "{count} categories list the same keypoints, and share their heatmaps: {some}.", *titles.values()
        )
    return names
