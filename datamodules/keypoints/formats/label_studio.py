"""Reads Label Studio's JSON export."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from taskzoo.datamodules.keypoints.formats.context import Context
from taskzoo.datamodules.keypoints.formats.figures import LabelledImage
from taskzoo.datamodules.keypoints.formats.image_finder import ImageFinder, in_usual_places
from taskzoo.datamodules.keypoints.formats.label_studio_regions import (
    BOXES,
    POINTS,
    Entry,
    kind_of,
    read_figures,
)
from taskzoo.datamodules.keypoints.formats.values import fields, sequence, stated_size
from taskzoo.errors import DataError
from taskzoo.io.files import relative_name
from taskzoo.io.images import IMAGE_SUFFIXES, probe_image
from taskzoo.io.text import read_json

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
    uploads = Uploads(context.finder)
    for file in files:
        tasks = _tasks(file)
        split = context.split_names.of_labels(relative_name(file, context.finder.root)) or "train"
        context.finder.expect(map(_image_name, tasks))
        for number, task in enumerate(tasks, 1):
            title = f"task {task.get('id', number)} ({_image_name(task)})".removesuffix(" ()")
            place = f"{file}, {title}"
            try:
                for name, results in _by_image(task, _results(task, title, context), context).items():
                    splits[split].append(_image(place, uploads.find(name), results, context))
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


def _by_image(task: Entry, results: list[Entry], context: Context) -> dict[str, list[Entry]]:
    """A task may show several images, each in a tag of its own or as a list. A result names its tag and place."""
    data = task["data"] if isinstance(task.get("data"), dict) else {}
    listed = {key: value if isinstance(value, list) else [value] for key, value in data.items()}
    paths = {key: [_path_in(str(each)) for each in values] for key, values in listed.items()}
    images = {key: each for key, each in paths.items() if each and each[0].lower().endswith(IMAGE_SUFFIXES)}
    shapes = [each for each in results if kind_of(each) in (*POINTS, *BOXES)]
    if not (shapes and context.uses_all_fields) or sum(map(len, images.values())) < 2:
        only = next(iter(images.values()), [""])[0] if len(images) == 1 and context.uses_all_fields else ""
        return {_image_name(task) or only: results} if results else {}
    views = dict.fromkeys(map(_view, shapes))
    found: dict[str, list[Entry]] = {}
    for tag, index in views:
        is_only_tag = all(other == tag for other, _ in views)
        usual = images.get("image") or (next(iter(images.values())) if len(images) == 1 else None)
        names = images.get(tag) or (usual if is_only_tag else None) or []
        if not (index.isdecimal() and int(index) < len(names)):
            raise DataError(
                f"its data has several images, and none is known as {tag}. Name each Image tag like its data's key."
            )
        own = [each for each in results if _view(each) == (tag, index) or kind_of(each) == "relation"]
        found.setdefault(names[int(index)], []).extend(own)
    return found


def _view(result: Entry) -> tuple[str, str]:
    tag = str(result.get("source") or result.get("to_name")).removeprefix("$")
    return tag, str(result.get("item_index") or 0)


def _path_in(address: str) -> str:
    if "://" not in address and not address.startswith("/data/"):
        return address
    try:
        parts = urlsplit(address)
    except ValueError:
        return address
    return parse_qs(parts.query).get("d", [unquote(parts.path)])[0].replace("\\", "/").lstrip("/")


@dataclass
class Uploads:
    """Finds a task's image, also under the name that it had before it was uploaded."""

    finder: ImageFinder

    def find(self, name: str) -> Path:
        if not name:
            raise DataError("its data names no single image.")
        if not name.startswith("data/upload/"):
            return self.finder.find(name)
        uploaded = name.rpartition("/")[2]
        plain = UPLOAD_PREFIX.sub("", uploaded)
        for each in (uploaded, plain):
            with suppress(DataError):
                return self.finder.find(each)
        renamed = self._by_uploaded_name.get(plain, [])
        return renamed[0] if len(renamed) == 1 else self.finder.find(plain)

    @cached_property
    def _by_uploaded_name(self) -> dict[str, list[Path]]:
        """An upload turns spaces into underscores, and drops other punctuation."""
        index = defaultdict(list)
        for file in self.finder.images:
            index[re.sub(r"[^-\w.]", "", file.name.strip().replace(" ", "_"))].append(file)
        return index


def _results(task: Entry, title: str, context: Context) -> list[Entry]:
    """Return the shapes of the task's ground truth, or else of its newest annotation. Predictions are no labels."""
    notes = context.notes
    annotations = [
        fields(each, "each annotation") for each in sequence(task.get("annotations"), "annotations")
    ]
    kept = [each for each in annotations if not _is_set(each.get("was_cancelled")) and each.get("result")]
    if context.uses_all_fields:
        kept = [each for each in kept if each.get("last_action") != "rejected"]
    if not kept:
        notes.warn("{count} task(s) have no annotation that stands, and are left out: {some}.", title)
        return []
    if len(kept) > 1:
        notes.guess(
            "{count} task(s) have several annotations, so the ground truth or else the newest is used: {some}.",
            title,
        )
    chosen = max(
        reversed(kept), key=lambda each: (_is_set(each.get("ground_truth")), str(each.get("updated_at", "")))
    )
    return [fields(each, "each result") for each in sequence(chosen["result"], "result")]


def _is_set(flag: Any) -> bool:
    return str(flag).lower() in ("true", "1")


def _image(place: str, file: Path, results: list[Entry], context: Context) -> LabelledImage:
    sizes = (
        stated_size({"height": each.get("original_height"), "width": each.get("original_width")})
        for each in results
    )
    size = next(filter(None, sizes), None)
    name = relative_name(file, context.finder.root)
    return LabelledImage(
        place, file, read_figures(results, size or probe_image(file)[:2], name, context), size
    )
