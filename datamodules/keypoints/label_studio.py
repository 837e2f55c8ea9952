"""Reads Label Studio's JSON export."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from taskzoo.datamodules.keypoints.context import Context
from taskzoo.datamodules.keypoints.figures import Figure, LabelledImage, box_between, gather_loose
from taskzoo.datamodules.keypoints.frames import ImageFinder
from taskzoo.datamodules.keypoints.label_places import in_usual_places
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.datamodules.keypoints.notes import Notes
from taskzoo.datamodules.keypoints.values import (
    brief,
    fields,
    numbers,
    sequence,
    stated_size,
    text,
)
from taskzoo.errors import DataError
from taskzoo.io.files import relative_name
from taskzoo.io.images import IMAGE_SUFFIXES, probe_image
from taskzoo.io.text import read_json

Entry = dict[str, Any]

#: What an upload puts before the file's own name.
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def is_label_studio(contents: Any) -> bool:
    """Tell a list of tasks, in the full export or the minimal one, from other JSON."""
    first = contents[0] if isinstance(contents, list) and contents else None
    return isinstance(first, dict) and bool({"annotations", "annotation_id"} & {key.lower() for key in first})


def find_exports(finder: ImageFinder) -> list[Path]:
    return [file for file in in_usual_places(finder.root, ".json") if is_label_studio(read_json(file))]


def read_exports(files: list[Path], context: Context) -> dict[str, list[LabelledImage]]:
    """Return the images of each split, which a file's name gives."""
    splits = defaultdict(list)
    for file in files:
        tasks = _tasks(file)
        split = context.split_names.of_labels(relative_name(file, context.finder.root)) or "train"
        context.finder.expect(map(_image_name, tasks))
        for number, task in enumerate(tasks, 1):
            place = f"{file}, task {task.get('id', number)} ({_image_name(task)})"
            try:
                if results := _results(task, context.notes):
                    splits[split].append(
                        _image(place, _find(_image_name(task), context.finder), results, context.notes)
                    )
            except DataError as error:
                context.report(DataError(f"{place}: {error}"))
    return splits


def _tasks(file: Path) -> list[Entry]:
    contents = read_json(file)
    try:
        tasks = [fields(each, "each task") for each in sequence(contents, "the file")]
    except DataError as error:
        raise DataError(f"{file}: {error}") from None
    if not any("annotations" in task for task in tasks):
        raise DataError(
            f"{file}: its tasks have no annotations. Export the project as JSON, and not as JSON-MIN."
        )
    return tasks


def _image_name(task: Entry) -> str:
    """Return the path in the task's address of its image, which is never opened. A project may call it anything."""
    data = task["data"] if isinstance(task.get("data"), dict) else {}
    paths = {key: _path_in(value) for key, value in data.items() if isinstance(value, str)}
    images = [path for path in paths.values() if path.lower().endswith(IMAGE_SUFFIXES)]
    return paths.get("image") or (images[0] if len(images) == 1 else "")


def _path_in(address: str) -> str:
    if "://" not in address and not address.startswith("/data/"):
        return address
    try:
        parts = urlsplit(address)
    except ValueError:
        return address
    return parse_qs(parts.query).get("d", [unquote(parts.path)])[0].replace("\\", "/").lstrip("/")


def _find(name: str, finder: ImageFinder) -> Path:
    if not name:
        raise DataError("its data names no single image.")
    if not name.startswith("data/upload/"):
        return finder.find(name)
    uploaded = name.rpartition("/")[2]
    try:
        return finder.find(uploaded)
    except DataError:
        return finder.find(UPLOAD_PREFIX.sub("", uploaded))


def _results(task: Entry, notes: Notes) -> list[Entry]:
    """Return the shapes of the task's ground truth, or else of its newest annotation. Predictions are no labels."""
    annotations = [
        fields(each, "each annotation") for each in sequence(task.get("annotations"), "annotations")
    ]
    kept = [each for each in annotations if not _is_set(each.get("was_cancelled")) and each.get("result")]
    if not kept:
        notes.warn("{count} task(s) have no annotation, and are left out: {some}.", _image_name(task))
        return []
    if len(kept) > 1:
        notes.guess(
            "{count} task(s) have several annotations, so the ground truth or else the newest is used: {some}.",
            _image_name(task),
        )
    chosen = max(
        reversed(kept), key=lambda each: (_is_set(each.get("ground_truth")), str(each.get("updated_at", "")))
    )
    return [fields(each, "each result") for each in sequence(chosen["result"], "result")]


def _is_set(flag: Any) -> bool:
    return str(flag).lower() in ("true", "1")


def _image(place: str, file: Path, results: list[Entry], notes: Notes) -> LabelledImage:
    """A point belongs to the rectangle that is its parent."""
    sizes = (
        stated_size({"height": each.get("original_height"), "width": each.get("original_width")})
        for each in results
    )
    size = next(filter(None, sizes), None)
    percent = np.array((size or probe_image(file)[:2])[::-1]) / 100
    # Where a project has a tool of its own for the names, they come in a second result with the same id.
    values: dict[str, Entry] = defaultdict(dict)
    for number, result in enumerate(results):
        kind = str(result.get("type")).strip().lower()
        if kind in ("keypointlabels", "keypoint", "rectanglelabels", "rectangle", "labels"):
            about = {"parent": result.get("parentid")} | ({} if kind == "labels" else {"kind": kind})
            key = str(result.get("id", number))
            key += f"#{number}" if "kind" in about and "kind" in values.get(key, {}) else ""
            values[key] |= fields(result.get("value"), "each value") | about
        elif isinstance(result.get("value"), dict) and "keypointlabels" in result["value"]:
            raise DataError(
                f"a point has the type {brief(result.get('type'))}. Correct it to keypointlabels."
            )
        else:
            notes.warn("Results that are no points or boxes are left out: {some}.", kind)
    boxes = {
        key: _box(each, percent) for key, each in values.items() if each.get("kind", "").startswith("rect")
    }
    groups: dict[str, Figure] = defaultdict(Figure)
    loose = Figure()
    for value in (each for each in values.values() if each.get("kind", "").startswith("keypoint")):
        names = sequence(value.get("keypointlabels") or value.get("labels"), "keypointlabels")
        if len(names) != 1:
            raise DataError(f"a point has {len(names)} names. Give each point one.")
        parent = str(value["parent"])
        figure = groups[parent] if parent in boxes else loose
        figure.add(text(names[0], "a point's name"), _pair(value, "x", "y")[None] * percent)
    for key, figure in groups.items():
        figure.box = boxes.pop(key)
    return LabelledImage(
        place, file, gather_loose(list(groups.values()), loose, list(boxes.values()), notes), size
    )


def _pair(value: Entry, *keys: str) -> Array:
    pair = np.concatenate([numbers(value.get(key), key) for key in keys])
    if len(pair) != 2:
        raise DataError(f"a shape needs one number each for {' and '.join(keys)}.")
    return pair


def _box(value: Entry, percent: Array) -> Array:
    """A rectangle turns clockwise about its first corner."""
    width, height = _pair(value, "width", "height") * percent
    turn = np.exp(1j * np.radians(numbers(value.get("rotation"), "rotation").sum()))
    corners = np.array([0, width, 1j * height, width + 1j * height]) * turn
    return box_between(np.stack([corners.real, corners.imag], 1) + _pair(value, "x", "y") * percent)
