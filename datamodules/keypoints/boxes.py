"""Lists the boxes that `predict` works in: those of a COCO file, or a detector's list of results."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from taskzoo.datamodules.keypoints.formats.coco import is_coco, read_coco
from taskzoo.datamodules.keypoints.formats.coco_objects import Entry
from taskzoo.datamodules.keypoints.formats.context import Context
from taskzoo.datamodules.keypoints.formats.image_finder import ImageFinder
from taskzoo.datamodules.keypoints.formats.values import fields, numbers, sequence, text
from taskzoo.datamodules.keypoints.inputs import OVERLAY, TABLES
from taskzoo.datamodules.keypoints.labels import KeypointItem, Origin, Schema
from taskzoo.datamodules.keypoints.notes import Notes
from taskzoo.errors import DataError, Report, UserError
from taskzoo.io.kinds import some
from taskzoo.io.stems import fit_stems
from taskzoo.io.text import read_json


def list_boxes(
    file: Path, root: Path | None, labels_file: Path | None, min_score: float, report: Report, notes: Notes
) -> list[KeypointItem]:
    """Return an item for each box. `labels_file` is a COCO file that says which image has which id."""
    folder = file.absolute().parent
    finder = ImageFinder(root or (folder.parent if folder.name.lower() == "annotations" else folder), notes)
    contents = read_json(file)
    if isinstance(contents, list):
        try:
            contents = _as_coco(contents, labels_file, min_score, finder)
        except DataError as error:
            raise DataError(f"{file}: {error}") from None
    items = read_coco(file, contents, Context(finder, Schema(), report, notes), unlabelled=True)
    entries = fields(contents, "the file")["annotations"]
    images = list(dict.fromkeys(item.files[0] for item in items))
    image_stems = dict(zip(images, fit_stems([each.stem for each in images], [OVERLAY], TABLES), strict=True))
    named: dict[str, KeypointItem] = {}
    for item in items:
        assert item.annotation is not None
        number = "".join(filter(str.isalnum, item.name.rsplit("#", 1)[1]))
        name = f"{item.files[0].stem}_{number}"
        while name in named:
            name += f"_{len(named)}"
        entry = fields(entries[item.annotation.order[1]], "each annotation")
        if _is_unsure(entry, min_score, item.name, notes):
            continue
        box = item.annotation.box.tolist() if item.annotation.has_extent else None
        ids = {key: entry[key] for key in ("image_id", "category_id") if key in entry}
        origin = Origin(image_stems[item.files[0]], box=box, coco_fields=ids | {"score": _score(entry)})
        named[name] = replace(item, name=name, origin=origin)
    return list(named.values())


def _score(entry: Entry) -> float:
    score = numbers(entry.get("score"), "score")
    return float(score[0]) if len(score) else 1.0


def _is_unsure(entry: Entry, min_score: float, place: str, notes: Notes) -> bool:
    if is_unsure := _score(entry) < min_score:
        notes.guess("{count} box(es) below data.min_box_score are left out.", place)
    return is_unsure


def _as_coco(
    detections: Sequence[Any], labels_file: Path | None, min_score: float, finder: ImageFinder
) -> dict[str, Any]:
    """Return a detector's list as a COCO file. Each box's id is its place in the list."""
    entries = [fields(each, "each detection") | {"id": number} for number, each in enumerate(detections)]
    for entry in entries:
        if not (entry.get("bbox") and "image_id" in entry):
            raise DataError(
                f"entry {entry['id']} needs an image_id and a bbox, as a detector's results have."
            )
        entry.pop("keypoints", None)
    known = _listed_in(labels_file) if labels_file else {}
    categories = (fields(each, "each category") for each in sequence(known.get("categories"), "categories"))
    posed = {text(each.get("id"), "id") for each in categories if each.get("keypoints")}
    kept = []
    for entry in entries:
        if posed and "category_id" in entry and text(entry["category_id"], "category_id") not in posed:
            finder.notes.guess(
                "{count} box(es) of categories without keypoints are left out.", str(entry["id"])
            )
        elif not _is_unsure(entry, min_score, str(entry["id"]), finder.notes):
            kept.append(entry)
    if not posed and len(kinds := {str(entry.get("category_id")) for entry in kept}) > 1:
        raise DataError(
            f"its boxes are of {len(kinds)} categories ({some(sorted(kinds))}), and the network would find its "
            "keypoints in all of them. Remove the other objects' boxes, or name a COCO file with data.labels_file, "
            "whose categories with keypoints are then kept."
        )
    return {"images": known.get("images") or _images_by_name(kept, finder), "annotations": kept}


def _listed_in(labels_file: Path) -> dict[str, Any]:
    contents = read_json(labels_file)
    if not (isinstance(contents, dict) and is_coco(contents | {"annotations": []})):
        raise UserError(f"data.labels_file: {labels_file} must be a COCO file that lists the images' ids.")
    return fields(contents, "the file")


def _images_by_name(entries: Sequence[Entry], finder: ImageFinder) -> list[Entry]:
    """Find each image by an entry's file_name, or else by a name that is its id, as 000000000785.jpg is 785."""
    by_number: dict[str, list[str]] = {}
    for image in finder.images:
        if image.stem.isascii() and image.stem.isdigit():
            by_number.setdefault(image.stem.lstrip("0") or "0", []).append(image.name)
    stems = {image.stem for image in finder.images} | {image.name for image in finder.images}
    names = {}
    for entry in entries:
        key = text(entry["image_id"], "image_id")
        candidates = set(by_number.get(key, ())) or ({key} & stems)
        if not entry.get("file_name") and len(candidates) != 1:
            raise DataError(
                f"no single image under {finder.root} is named after the image_id {key}. Name the images' folder "
                "with data.root, or a COCO file that lists their ids with data.labels_file."
            )
        names[key] = entry.get("file_name") or min(candidates)
    if any(not entry.get("file_name") for entry in entries):
        finder.notes.guess(
            "Each image_id is taken for the name of its image: {some}.", *map(str, names.values())
        )
    return [{"id": key, "file_name": name} for key, name in names.items()]
