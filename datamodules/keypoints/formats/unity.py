"""Reads Unity label files: the training script's, the public release's and the later instance lists."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from taskzoo.datamodules.keypoints.formats.context import Context
from taskzoo.datamodules.keypoints.formats.image_finder import ImageFinder
from taskzoo.datamodules.keypoints.formats.values import brief, fields, numbers, stated_size, text
from taskzoo.datamodules.keypoints.frames import source_of, stated_video
from taskzoo.datamodules.keypoints.labels import KeypointItem, Labels, Schema, Stroke
from taskzoo.datamodules.keypoints.notes import Notes
from taskzoo.errors import DataError, suggestion
from taskzoo.io.text import read_json

DRAWN = ("point", "curve")
TYPES = (*DRAWN, "off", "blurred")
SPLIT_FILES = {"train": ("train",), "val": ("val", "tune"), "test": ("test",)}


def find_unity_files(root: Path) -> dict[str, Path]:
    """Return each split's label file, or nothing if `root` has no Unity layout."""
    for folder in (root / "labels" / "unity", root / "labels", root):
        files = {file.name.lower(): file for file in sorted(folder.glob("*.[jJ][sS][oO][nN]"))}
        found = {
            split: files[name]
            for split, words in SPLIT_FILES.items()
            for name in (f"labels-{word}.json" for word in reversed(words))
            if name in files
        }
        whole = files.get("labels-all.json") or files.get("labels.json")
        if whole and "train" not in found:
            return {"train": whole}
        if found:
            return found
    return {}


def read_keys(file: Path) -> Schema:
    """Read a keys.json, whose order is the order of the channels."""
    schema = Schema()
    contents = read_json(file)
    if not isinstance(contents, dict) or not contents:
        raise DataError(f"{file}: expected a JSON object that maps each keypoint's name to its settings.")
    for name, value in contents.items():
        try:
            entry = fields(value, "its entry")
            colour = numbers(entry.get("rgb"), "rgb")
        except DataError as error:
            raise DataError(f"{file}, keypoint {name}: {error}") from None
        schema.add(name, curve=str(entry.get("type")).strip().lower() == "curve")
        if len(colour) == 3 and np.isfinite(colour).all():
            schema.colours[name] = (colour / (255 if colour.max() > 1 else 1)).clip(0, 1).tolist()
    return schema


def read_labels_json(file: Path) -> Any:
    """Like `read_json`, but says at which frame and keypoint a cut-off file ends."""
    try:
        return read_json(file)
    except DataError as error:
        place = _last_label(file) if "cut off" in str(error) else ""
        raise DataError(f"{error} {place}".strip()) from None


def _last_label(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            stream.seek(max(0, file.stat().st_size - 2**16))
            tail = stream.read().decode(errors="ignore")
    except OSError:
        return ""
    frames = list(re.finditer(r'"([^"]{1,300})"\s*:\s*\{\s*"labels"', tail))
    if not frames:
        return ""
    keypoints = re.findall(r'"([^"]{1,300})"\s*:\s*(?:\[\s*)?\{', tail[frames[-1].end() :])
    return f"It ends in frame {frames[-1][1]}{f', at keypoint {keypoints[-1]}' if keypoints else ''}."


def read_unity(file: Path, contents: Any, context: Context) -> list[KeypointItem]:
    """Return the file's frames, and add its keypoints to the schema. Bad frames are reported."""
    if not isinstance(contents, dict):
        raise DataError(f"{file}: expected a JSON object that maps each frame's name to its labels.")
    keys = read_keys(file.with_name("keys.json")) if file.with_name("keys.json").is_file() else Schema()
    for name in keys.names:
        context.schema.add(name, name in keys.curves)
    context.schema.colours |= keys.colours
    context.finder.expect(contents)
    items = []
    for frame, value in contents.items():
        try:
            entry = fields(value, "its entry")
            if not isinstance(entry.get("labels"), dict):
                raise DataError('it has no "labels" object.')
            image = _find_image(frame, entry, file, context.finder)
            size = stated_size(entry)
        except DataError as error:
            context.report(DataError(f"{file}, frame {frame}: {error}"))
            continue
        labels = _read_labels(file, frame, entry["labels"], keys, context)
        if labels is not None:
            # Unity's tools label the stored image, whereas `predict` labels the upright one and marks that.
            seen = "upright" if entry.get("upright") is True else None if size else "stored"
            source = source_of(image, context.finder.root, context.numbered)
            video = stated_video(image, entry)
            items.append(
                KeypointItem(
                    frame, source, (image,), labels, labelled_size=size, labelled_as=seen, video=video
                )
            )
    return items


def _read_labels(
    file: Path, frame: str, entries: dict[str, Any], keys: Schema, context: Context
) -> Labels | None:
    """Return one frame's labels, or None if one of them had to be reported."""
    notes = context.notes
    labels: Labels = {}
    is_sound = True
    for name, label in entries.items():
        if keys.names and name not in keys.names:
            notes.warn("Ignoring {count} keypoint(s) that keys.json lacks: {some}.", name)
            continue
        try:
            kind, strokes = _read_label(label, f"{name} in {frame}", notes)
        except DataError as error:
            context.report(DataError(f"{file}, frame {frame}, keypoint {name}: {error}"))
            is_sound = False
            continue
        is_curve = not keys.names and any(len(each.points) > 1 for each in strokes)
        context.schema.add(name, is_curve)
        if is_curve and kind == "point":
            notes.guess(
                "{count} keypoint(s) are taken for curves, as a label has several positions: {some}.", name
            )
        if strokes or kind == "off":
            labels[name] = strokes
        elif kind != "blurred":
            notes.warn(
                "{count} label(s) have no finite position and count as blurred: {some}.", f"{name} in {frame}"
            )
    return labels if is_sound else None


def _find_image(frame: str, entry: dict[str, Any], file: Path, finder: ImageFinder) -> Path:
    stated = entry.get("file")
    if isinstance(stated, str) and os.path.isfile(path := os.path.normpath(file.parent / stated)):
        return Path(path)
    return finder.find(frame)


def _read_label(label: Any, place: str, notes: Notes) -> tuple[str, tuple[Stroke, ...]]:
    """Return a label's type and its usable instances."""
    if isinstance(label, dict) and label.get("type") == "point" and len(label) == 3:
        # Most labels are single points, and this shortcut keeps start-up quick.
        with suppress(KeyError, OverflowError, TypeError, ValueError):
            x = float(label["x"])
            y = float(label["y"])
            return "point", (Stroke(np.array([[x, y]])),) if math.isfinite(x + y) else ()
    later = isinstance(label, list)
    instances = [fields(each, "a label") for each in (label if later or label is None else [label]) or []]
    kinds = [_read_type(instance, place, notes) for instance in instances] or ["blurred"]
    drawn = []
    for instance, kind in zip(instances, kinds, strict=False):
        if kind in DRAWN and kinds[0] in DRAWN:
            drawn.append(instance)
        elif _has_position(instance):
            notes.warn(
                "{count} label(s) are off or blurred, so a position in them is not used: {some}.", place
            )
    strokes = [_read_stroke(instance, later) for instance in drawn]
    # One unusable instance drops them all, or the target would teach that nothing is where it lies.
    usable = all(len(stroke.points) and all(map(math.isfinite, stroke.points.flat)) for stroke in strokes)
    return kinds[0], tuple(strokes) if usable else ()


def _has_position(instance: dict[str, Any]) -> bool:
    return any(value not in (None, []) and str(value).strip() for value in map(instance.get, "xy"))


def _read_type(instance: dict[str, Any], place: str, notes: Notes) -> str:
    if instance.get("type") in (None, ""):
        if not _has_position(instance):
            return "blurred"
        notes.guess("{count} label(s) have a position but no type, and are taken as visible: {some}.", place)
        return "point"
    kind = text(instance["type"], "its type").strip().lower()
    if kind not in TYPES:
        raise DataError(f"unknown label type {brief(instance['type'])}. {suggestion(kind, TYPES)}")
    return kind


def _read_stroke(instance: dict[str, Any], later: bool) -> Stroke:
    x = numbers(instance.get("x"), "x")
    y = numbers(instance.get("y"), "y")
    if len(x) != len(y):
        raise DataError(f"it has {len(x)} x and {len(y)} y coordinates. Give the same number of each.")
    stated = instance.get("straight_segment")
    flags = [] if stated is None else numbers(stated, "straight_segment").tolist()
    if len(flags) not in (0, len(x)):
        raise DataError(
            f"it has {len(x)} points and {len(flags)} straight_segment flags. Give one per point."
        )
    straight = tuple(flag == 1 for flag in flags) or ((False,) * len(x) if later else None)
    return Stroke(np.array([x, y]).T, straight)
