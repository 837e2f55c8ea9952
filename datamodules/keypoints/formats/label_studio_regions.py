"""Reads the results of one Label Studio annotation: its points and boxes, and which of them belong together."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from taskzoo.datamodules.keypoints.formats.context import Context
from taskzoo.datamodules.keypoints.formats.figures import Figure, box_between
from taskzoo.datamodules.keypoints.formats.sketch import Sketch, turned_box
from taskzoo.datamodules.keypoints.formats.values import brief, fields, numbers, sequence, text
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.errors import DataError

Entry = dict[str, Any]

POINTS = ("keypointlabels", "keypoint")
BOXES = ("rectanglelabels", "rectangle")


def kind_of(result: Entry) -> str:
    return str(result.get("type")).strip().lower()


def read_figures(results: list[Entry], size: tuple[int, int], name: str, context: Context) -> list[Figure]:
    """Return the objects on an image of this height and width, which notes call `name`.

    `image_rotation` only turns the view: positions are saved for the image as it was loaded.
    """
    percent = np.array(size[::-1]) / 100
    regions = _regions(results, context)
    boxes = {key: each for key, each in regions.items() if each.get("kind") in BOXES}
    points = {key: _name(each, context) for key, each in regions.items() if each.get("kind") in POINTS}
    if context.uses_all_fields:
        links = list(_links(results, regions, points, boxes))
    else:
        links = [(key, regions[key]["parent"]) for key in points if regions[key]["parent"] in boxes]
    linked = _linked(links, points, boxes, name, context)
    sketch = Sketch(name, context)
    figures: dict[int, Figure] = {}
    for key, keypoint in points.items():
        members = linked[key]
        if id(members) not in figures:
            figures[id(members)] = sketch.figure(next((each for each in members if each in boxes), None))
        figures[id(members)].add(keypoint, _pair(regions[key], "x", "y")[None] * percent)
    for key, value in boxes.items():
        labels = sequence(value.get("rectanglelabels") or value.get("labels"), "rectanglelabels")
        group = key if id(linked[key]) in figures else None
        sketch.add_box(group, _box(value, percent), str(labels[0]) if labels else "")
    return sketch.figures()


def _regions(results: list[Entry], context: Context) -> dict[str, Entry]:
    """Where a project has a tool of its own for the names, they come in a second result with the same id."""
    regions: dict[str, Entry] = defaultdict(dict)
    for number, result in enumerate(results):
        kind = kind_of(result)
        if kind in (*POINTS, *BOXES, "labels"):
            key = str(result.get("id", number))
            about = {}
            if kind != "labels":
                about = {
                    "kind": kind,
                    "parent": str(result.get("parentid") or ""),
                    "tool": result.get("from_name"),
                }
                key += f"#{number}" if "kind" in regions.get(key, {}) else ""
            regions[key] |= fields(result.get("value"), "each value") | about
        elif isinstance(result.get("value"), dict) and "keypointlabels" in result["value"]:
            raise DataError(
                f"a point has the type {brief(result.get('type'))}. Correct it to keypointlabels."
            )
        elif kind != "relation":
            context.notes.warn("Results that are no points or boxes are left out: {some}.", kind)
    return regions


def _name(point: Entry, context: Context) -> str:
    names = sequence(point.get("keypointlabels") or point.get("labels"), "keypointlabels")
    is_bare = point["kind"] == "keypoint" and "labels" not in point
    if is_bare and not names and point["tool"] and context.uses_all_fields:
        names = [point["tool"]]  # a KeyPoint tool without labels marks one kind of point
    if len(names) != 1:
        raise DataError(f"a point has {len(names)} names. Give each point one.")
    return text(names[0], "a point's name")


def _links(
    results: list[Entry], regions: dict[str, Entry], points: dict[str, str], boxes: dict[str, Entry]
) -> Iterator[tuple[str, str]]:
    """Yield the pairs of regions that may be of one object, the surest first."""
    yield from ((key, each["parent"]) for key, each in regions.items() if each.get("parent"))
    relations = (each for each in results if kind_of(each) == "relation")
    pairs = (
        sorted(map(str, (each.get("from_id"), each.get("to_id"))), key=boxes.__contains__)
        for each in relations
    )
    ends = dict.fromkeys((one, other) for one, other in pairs)
    to_boxes = [(one, other) for one, other in ends if one in points and other in boxes]
    # A point that is related to several boxes is left to the one that holds it.
    counts = Counter(one for one, _ in to_boxes)
    yield from (pair for pair in to_boxes if counts[pair[0]] == 1)
    yield from ((one, other) for one, other in ends if one not in points or other not in boxes)


def _linked(
    links: list[tuple[str, str]], points: dict[str, str], boxes: dict[str, Entry], name: str, context: Context
) -> dict[str, set[str]]:
    """Return for each region those of its object. An object has one box, and a line joins no two of one name."""
    linked = {key: {key} for key in (*points, *boxes, *(end for link in links for end in link))}
    for ends in links:
        one, other = (linked[end] for end in ends)
        if one is other:
            continue
        have_boxes = all(any(key in boxes for key in members) for members in (one, other))
        shared = {points.get(key) for key in one} & {points.get(key) for key in other}
        if have_boxes or (all(end in points for end in ends) and shared - {None}):
            context.notes.guess(
                "{count} image(s) have links between objects, which stay apart: {some}.", name
            )
        else:
            other |= one
            linked |= dict.fromkeys(one, other)
    return linked


def _pair(value: Entry, *keys: str) -> Array:
    pair = np.concatenate([numbers(value.get(key), key) for key in keys])
    if len(pair) != 2:
        raise DataError(f"a shape needs one number each for {' and '.join(keys)}.")
    return pair


def _box(value: Entry, percent: Array) -> Array:
    """A rectangle turns about its first corner."""
    corner = _pair(value, "x", "y") * percent
    box = box_between(np.stack([corner, corner + _pair(value, "width", "height") * percent]))
    return turned_box(box, numbers(value.get("rotation"), "rotation").sum(), corner)
