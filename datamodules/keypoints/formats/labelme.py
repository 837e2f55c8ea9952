"""Reads labelme's JSON files, of which each image has one."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from taskzoo.datamodules.keypoints.formats.context import Context
from taskzoo.datamodules.keypoints.formats.figures import Figure, LabelledImage, box_between
from taskzoo.datamodules.keypoints.formats.image_finder import ImageFinder
from taskzoo.datamodules.keypoints.formats.sketch import Sketch
from taskzoo.datamodules.keypoints.formats.values import brief, fields, numbers, sequence, stated_size, text
from taskzoo.errors import DataError, suggestion
from taskzoo.io.files import relative_name
from taskzoo.io.images import probe_image
from taskzoo.io.text import read_json

READ_SHAPES = ("point", "line", "linestrip", "rectangle")
#: These have four corners. The second is X-AnyLabeling's, which saves the same format, as are the last two below.
TURNED_BOXES = ("oriented_rectangle", "rotation")
OTHER_SHAPES = (*TURNED_BOXES, "polygon", "circle", "mask", "points", "cuboid", "quadrilateral")
#: labelme writes its shapes within this many bytes of a file's start, after the image's flags.
HEAD_BYTES = 4096


def is_labelme(contents: Any) -> bool:
    return isinstance(contents, dict) and {"shapes", "imagepath"} <= {key.lower() for key in contents}


def find_files(finder: ImageFinder) -> list[Path]:
    """Return all JSON files, if the first that is named after an image, or that may hold its own, is labelme's."""
    stems = {image.stem for image in finder.images}
    named = (file for file in finder.json_files if file.stem in stems)
    for file in chain(named, filter(_may_embed, finder.json_files)):
        try:
            return finder.json_files if is_labelme(read_json(file)) else []
        except DataError:
            continue
    return []


def _may_embed(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as stream:
        return re.search(b'"shapes"|"imageData"', stream.read(HEAD_BYTES)) is not None
    return False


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
            figures = _figures(sequence(entry["shapes"], "shapes"), Sketch(name, context))
            size = stated_size({"height": entry.get("imageheight"), "width": entry.get("imagewidth")})
            image = _image(file, entry, size, context)
        except DataError as error:
            context.report(DataError(f"{file}: {error}"))
            continue
        # `DataModule` sorts a new run's samples by their folders.
        split = context.split_names.of_folder(name.rpartition("/")[0]) if context.is_lenient else None
        # labelme turns an image upright before it embeds it, and shows an embedded one as it is stored.
        seen = "stored" if image == file else "upright"
        splits[split or "train"].append(LabelledImage(str(file), image, figures, size, seen))
    return splits


def _image(file: Path, entry: dict[str, Any], size: tuple[int, int] | None, context: Context) -> Path:
    """Return the image's file, or `file` itself where only its embedded copy is what was labelled."""
    has_copy = bool(entry.get("imagedata")) and context.uses_all_fields
    try:
        image = _find(file, text(entry["imagepath"], "imagePath"), context.finder)
        if not (has_copy and size) or probe_image(image)[:2] in (size, size[::-1]):
            return image
    except DataError:
        if not has_copy:
            raise
    context.notes.guess(
        "{count} label file(s) have no image of their name and size, so the copy inside them is used: {some}.",
        relative_name(file, context.finder.root),
    )
    return file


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


def _figures(shapes: list[Any], sketch: Sketch) -> list[Figure]:
    """Shapes with the same group_id are one object."""
    context = sketch.context
    for shape in (fields(each, "each shape") for each in shapes):
        kind = str(shape.get("shape_type") or "polygon").strip().lower()
        kind = "rectangle" if kind in TURNED_BOXES and context.uses_all_fields else kind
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
        group = None if shape.get("group_id") in (None, "") else text(shape["group_id"], "group_id")
        if kind == "rectangle":
            sketch.add_box(group, box_between(np.array(pairs)), label)
        else:
            sketch.figure(group).add(label, np.array(pairs))
    return sketch.figures()
