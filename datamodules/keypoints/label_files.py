"""Finds a folder's label files, and hands each to the reader of its format."""

from pathlib import Path

from taskzoo.datamodules.keypoints.coco import find_coco_files, is_coco, read_coco
from taskzoo.datamodules.keypoints.frames import ImageFinder
from taskzoo.datamodules.keypoints.labels import KeypointItem, Schema
from taskzoo.datamodules.keypoints.unity import find_unity_files, read_labels_json, read_unity
from taskzoo.errors import Report, UserError


def read_folder(
    root: Path,
    labels_file: Path | None,
    label_format: str,
    schema: Schema,
    report: Report,
    numbered: bool,
) -> dict[str, list[KeypointItem]]:
    """Return the items of each split under `root`, and add their keypoints to `schema`."""
    files = (
        {} if label_format == "coco" else {split: [file] for split, file in find_unity_files(root).items()}
    )
    if labels_file is not None:
        if not labels_file.is_file():
            raise UserError(f"data.labels_file: {labels_file} does not exist.")
        files = {"train": [labels_file]}
    named = bool(files)
    if not named and label_format != "unity":
        files = find_coco_files(root)

    finder = ImageFinder(root)
    found = {}
    for split in ("train", "val", "test"):
        read: Path | None = None
        for file in files.get(split, ()):
            contents = read_labels_json(file)
            coco = label_format == "coco" or (label_format == "auto" and is_coco(contents))
            if not (named or is_coco(contents)):
                continue  # some other JSON file
            if read is not None:
                raise UserError(
                    f"{read} and {file} may both be the {split} labels. Set data.labels_file to one."
                )
            reader = read_coco if coco else read_unity
            read = file
            found[split] = reader(file, contents, finder, schema, report, numbered)
    if not found:
        raise UserError(
            f"{root} holds no keypoint labels. Expected Unity's labels-train.json or labels.json (also in "
            "labels/ or labels/unity/), or a COCO file (also in annotations/). Or set data.labels_file."
        )
    # A single label file is the whole data set, even if it is named after validation or test.
    return {"train": next(iter(found.values()))} if len(found) == 1 else found
