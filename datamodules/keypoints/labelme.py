"""Reads labelme's JSON files, of which each image has one."""

import os
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from taskzoo.datamodules.keypoints.context import Context
from taskzoo.datamodules.keypoints.figures import Figure, LabelledImage, box_between, gather_loose
from taskzoo.datamodules.keypoints.frames import ImageFinder
from taskzoo.datamodules.keypoints.values import (
    brief,
    fields,
    numbers,
    sequence,
    stated_size,
    text,
)
from taskzoo.errors import DataError, suggestion
from taskzoo.io.files import relative_name
from taskzoo.io.text import read_json

READ_SHAPES = ("point", "line", "linestrip", "rectangle")
#: The last three are X-AnyLabeling's, which saves the same format.
OTHER_SHAPES = (
    "polygon",
    "circle",
    "mask",
    "points",
    "oriented_rectangle",
    "rotation",
    "cuboid",
    "quadrilateral",
)


def is_labelme(contents: Any) -> bool:
    return isinstance(contents, dict) and {"shapes", "imagepath"} <= {key.lower() for key in contents}


def find_files(finder: ImageFinder) -> list[Path]:
    """Return the JSON files that are named after an image, if the first that can be parsed is labelme's."""
    stems = {image.stem for image in finder.images}
    for file in (each for each in finder.json_files if each.stem in stems):
        try:
            return finder.json_files if is_labelme(read_json(file)) else []
        except DataError:
            continue
    return []


def read_files(files: list[Path], context: Context) -> dict[str, list[LabelledImage]]:
    """Return the images of each split, which a folder such as train or val gives."""
    splits = defaultdict(list)
    for file in files:
        name = relative_name(file, context.finder.root)
        try:
            contents = read_json(file)
        except DataError as error:
            context.report(error)
            continue
        if not is_labelme(contents):
            context.notes.warn("{count} JSON file(s) are not labelme's, and are left out: {some}.", name)
            continue
        entry = fields(contents, "the file")
        try:
            figures = _figures(sequence(entry["shapes"], "shapes"), context)
            image = _find(file, text(entry["imagepath"], "imagePath"), context.finder)
            size = stated_size({"height": entry.get("imageheight"), "width": entry.get("imagewidth")})
        except DataError as error:
            context.report(DataError(f"{file}: {error}"))
            continue
        # `DataModule` sorts a new run's samples by their folders.
        split = context.split_names.of_folder(name.rpartition("/")[0]) if context.is_stored_run else None
        splits[split or "train"].append(LabelledImage(str(file), image, figures, size))
    return splits


def _find(file: Path, stated: str, finder: ImageFinder) -> Path:
    """Look at the stated path and beside the file. Namesakes in other folders are other videos' frames."""
    wanted = PurePosixPath(stated.replace("\\", "/"))
    if wanted.stem != file.stem:
        raise DataError(
            f"its imagePath, {wanted.name}, is not named like it. Give both the name of the right image."
        )
    for place in (file.parent / wanted, file.with_name(wanted.name), finder.root / "images" / wanted.name):
        is_ours = place.parent != finder.root / "images" or file.parent.parent == finder.root
        if is_ours and os.path.isfile(place):
            return Path(os.path.normpath(place))
    raise DataError(f"its image, {stated}, does not exist. Put it beside the file, or remove the file.")


def _figures(shapes: list[Any], context: Context) -> list[Figure]:
    """Shapes with the same group_id are one object."""
    groups: dict[str, Figure] = defaultdict(Figure)
    loose = Figure()
    loose_boxes = []
    for shape in (fields(each, "each shape") for each in shapes):
        kind = str(shape.get("shape_type") or "polygon").strip().lower()
        if kind not in READ_SHAPES:
            if kind not in OTHER_SHAPES:
                raise DataError(f"unknown shape_type {brief(kind)}. {suggestion(kind, READ_SHAPES)}")
            context.notes.warn("Shapes that are no points, lines or boxes are left out: {some}.", kind)
            continue
        label = text(shape.get("label"), "each shape's label")
        pairs = [numbers(pair, f"the points of {label}") for pair in sequence(shape.get("points"), "points")]
        if not pairs or any(len(pair) != 2 for pair in pairs) or (kind == "point") != (len(pairs) == 1):
            raise DataError(
                f"the points of the {kind} {label} must be [x, y] pairs, and only a point has one."
            )
        is_loose = shape.get("group_id") in (None, "")
        figure = loose if is_loose else groups[text(shape["group_id"], "group_id")]
        if kind != "rectangle":
            figure.add(label, np.array(pairs))
        elif is_loose:
            loose_boxes.append(box_between(np.array(pairs)))
        else:
            figure.box = box_between(np.array(pairs))
    return gather_loose(list(groups.values()), loose, loose_boxes, context.notes)
