"""Recognises the format of a folder's labels, and hands them to its reader."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from taskzoo.core.data import SPLITS
from taskzoo.datamodules.keypoints.formats import (
    cvat,
    deeplabcut,
    json_labels,
    label_studio,
    labelme,
    sleap,
    yolo,
)
from taskzoo.datamodules.keypoints.formats.coco import is_coco
from taskzoo.datamodules.keypoints.formats.context import Context
from taskzoo.datamodules.keypoints.formats.figures import LabelledImage, make_items
from taskzoo.datamodules.keypoints.formats.image_finder import ImageFinder
from taskzoo.datamodules.keypoints.labels import KeypointItem
from taskzoo.errors import UserError
from taskzoo.io.files import OUTPUT_MARKER, relative_name
from taskzoo.io.kinds import some


class Tool(NamedTuple):
    """An annotation tool's own format."""

    title: str
    suffixes: tuple[str, ...]  # by which `data.labels_file` is known as this tool's
    find: Callable[[ImageFinder], list[Path]]
    read: Callable[[list[Path], Context], dict[str, list[LabelledImage]]]


TOOLS = {
    "dlc": Tool("DeepLabCut", (".csv",), deeplabcut.find_tables, deeplabcut.read_tables),
    "slp": Tool("SLEAP", (".slp",), sleap.find_projects, sleap.read_projects),
    "yolo": Tool("YOLO-pose", (".yaml", ".yml"), yolo.find_settings, yolo.read_data_set),
    "cvat": Tool("CVAT", (".xml",), cvat.find_exports, cvat.read_exports),
    "labelme": Tool("labelme", (), labelme.find_files, labelme.read_files),
    "label_studio": Tool("Label Studio", (), label_studio.find_exports, label_studio.read_exports),
}
FORMATS = ("auto", "unity", "coco", *TOOLS)
#: Files that show labels of another format beside Unity's or COCO's.
OTHER_LABELS = {
    "coco/annotations.json": "coco",
    "dlc/config.yaml": "dlc",
    "slp/*.slp": "slp",
    "labeled-data/*/CollectedData*.csv": "dlc",
    "CollectedData*.csv": "dlc",
    "annotations.xml": "cvat",
}
EXPECTED = (
    "Unity's labels-train.json or labels.json (also in labels/ or labels/unity/), a COCO file (also in "
    "annotations/), DeepLabCut's CollectedData CSV files, SLEAP's .slp, YOLO's YAML file with kpt_shape, CVAT's XML, "
    "or the JSON of labelme or Label Studio"
)


def labelled_folder(root: Path, label_format: str) -> Path:
    """Return `root`, or the labels in that format that `predict` has written inside it."""
    return root / label_format if (root / label_format / OUTPUT_MARKER).is_file() else root


def read_folder(
    context: Context, labels_file: Path | None, label_format: str
) -> dict[str, list[KeypointItem]]:
    """Return the items of each split under the finder's root."""
    if labels_file is not None:
        return _read_named(context, labels_file, label_format)
    finder = context.finder
    # Unity's and COCO's files win over a tool's own, which they are often exported from.
    files = {} if label_format in TOOLS else json_labels.choose(context, label_format)
    if files and not any(label_studio.is_label_studio(each.contents) for each in files.values()):
        if label_format == "auto" and not context.is_lenient:
            _refuse_others(files, finder.root)
        _note_unread_projects([], context)
        return json_labels.read(files, label_format, context)
    wanted = [name for name in TOOLS if label_format in ("auto", name)]
    found = {name: paths for name in wanted if (paths := TOOLS[name].find(finder))}
    if len(found) > 1 and context.listing_rules < 4:  # those rules read no .slp
        found.pop("slp", None)
    if len(found) > 1:
        raise UserError(
            f"{finder.root} holds labels in {len(found)} formats. Choose one with "
            f"{' or '.join(f'data.format={name}' for name in found)}."
        )
    if not found:
        deeplabcut.refuse_hdf5_alone(finder.root)
        kind = "" if label_format == "auto" else f" in data.format={label_format}"
        raise UserError(
            f"{finder.root} holds no keypoint labels{kind}. Expected {EXPECTED}. Or set data.labels_file."
        )
    ((name, paths),) = found.items()
    if name == "dlc":
        paths = deeplabcut.choose_tables(paths, context)
    _note_unread_projects(paths, context)
    return _read_tool(TOOLS[name], paths, context)


def _read_named(context: Context, file: Path, label_format: str) -> dict[str, list[KeypointItem]]:
    context = context._replace(split_names=replace(context.split_names, train_on=[*file.parts]))
    if not file.is_file():
        raise UserError(f"data.labels_file: {file} does not exist.")
    if label_format == "auto":
        label_format = next(
            (name for name, tool in TOOLS.items() if file.suffix.lower() in tool.suffixes), "auto"
        )
    if label_format not in TOOLS:
        parsed = json_labels.parsed(file)
        if label_format == "auto" and label_studio.is_label_studio(parsed.contents):
            label_format = "label_studio"
        elif label_format == "auto" and labelme.is_labelme(parsed.contents):
            label_format = "labelme"
        else:
            return json_labels.read({"train": parsed}, label_format, context)
    return _read_tool(TOOLS[label_format], [file], context, is_named=True)


def _read_tool(
    tool: Tool, files: list[Path], context: Context, is_named: bool = False
) -> dict[str, list[KeypointItem]]:
    names = some([relative_name(file, context.finder.root) for file in files])
    context.notes.guess("Labels: {some}.", f"{names} ({tool.title})")
    images = tool.read(files, context)
    if len(images) == 1 and (is_named or context.is_lenient):  # a lone file trains, whatever its name
        images = {"train": next(iter(images.values()))}
    return make_items({split: images[split] for split in SPLITS if split in images}, context)


def _note_unread_projects(read: list[Path], context: Context) -> None:
    finder = context.finder
    context.notes.warn(
        "{count} SLEAP file(s) are not read: {some}. To train on one, name it with data.labels_file.",
        *(relative_name(file, finder.root) for file in finder.sleap_files if file not in read),
    )


def _refuse_others(files: dict[str, json_labels.LabelFile], root: Path) -> None:
    """Stop at labels that may be the newer ones, such as the corrected copies in a folder that `predict` wrote."""
    if others := [name for pattern, name in OTHER_LABELS.items() if any(root.glob(pattern))]:
        own = "coco" if any(is_coco(each.contents) for each in files.values()) else "unity"
        choices = " or ".join(f"data.format={name}" for name in dict.fromkeys([own, *others]))
        raise UserError(
            f"{root} holds several sets of labels, and any may be the corrected one. Choose with {choices}."
        )
