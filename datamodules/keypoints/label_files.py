"""Chooses a folder's label files by their names, and hands each to the reader of its format."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from taskzoo.core.data import SPLITS
from taskzoo.datamodules.keypoints.coco import is_coco, lacks_keypoints, read_coco
from taskzoo.datamodules.keypoints.context import Context
from taskzoo.datamodules.keypoints.labels import KeypointItem
from taskzoo.datamodules.keypoints.unity import find_unity_files, read_labels_json, read_unity
from taskzoo.errors import DataError, UserError
from taskzoo.io.files import list_folders, relative_name

SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_WORDS |= dict.fromkeys(("val", "valid", "validation"), "val")
#: What lies beside the keypoints in COCO's own download. These are too large to parse for nothing.
OTHER_COCO_FILES = ("captions_", "instances_", "stuff_", "panoptic_", "image_info_")
KEYS_FILE = "keys.json"


class LabelFile(NamedTuple):
    """A parsed label file."""

    path: Path
    contents: Any


def read_folder(
    context: Context, labels_file: Path | None, label_format: str
) -> dict[str, list[KeypointItem]]:
    """Return the items of each split under the finder's root."""
    root = context.finder.root
    if labels_file is None:
        files = _choose(root, label_format, prefer_whole=context.is_old_run)
    elif labels_file.is_file():
        files = {"train": _parsed(labels_file)}
    else:
        raise UserError(f"data.labels_file: {labels_file} does not exist.")
    if len(files) == 1:  # a single file is the whole data set, even if it is named after validation or test
        files = {"train": next(iter(files.values()))}
    _refuse_without_keypoints(list(files.values()))

    found = {}
    for split in (split for split in SPLITS if split in files):
        path, contents = files[split]
        coco = label_format == "coco" or (label_format == "auto" and is_coco(contents))
        role = f"as {split}" if len(files) > 1 else "with no split of its own"
        context.notes.guess(
            "Labels: {some}.", f"{relative_name(path, root)} ({'COCO' if coco else 'Unity'}) {role}"
        )
        found[split] = read_coco(path, contents, context) if coco else read_unity(path, contents, context)
    read = {each.path.resolve() for each in files.values()}
    unread = (
        each for each in context.finder.json_files if each.name != KEYS_FILE and each.resolve() not in read
    )
    context.notes.warn(
        "{count} JSON file(s) are not used as labels: {some}. data.labels_file chooses one.",
        *(relative_name(each, root) for each in unread),
    )
    return found


def _parsed(path: Path) -> LabelFile:
    return LabelFile(path, read_labels_json(path))


def _choose(root: Path, label_format: str, prefer_whole: bool) -> dict[str, LabelFile]:
    """`prefer_whole` lets labels.json, or a file with keypoint in its name, hide all others."""
    unity = {} if label_format == "coco" else find_unity_files(root)
    candidates = [] if label_format == "unity" else _json_files(root)
    # Any tool may call its export labels.json, so that name does not hide the user's own split.
    is_plain = [file.name.lower() for file in unity.values()] == ["labels.json"]
    if is_plain and not prefer_whole and _has_own_split(candidates, root):
        files = _choose_coco(root, candidates, prefer_whole)
        if "val" in files:
            return files
    if unity:
        return {split: _parsed(file) for split, file in unity.items()}
    if files := _choose_coco(root, candidates, prefer_whole):
        return files
    raise UserError(
        f"{root} holds no keypoint labels. Expected Unity's labels-train.json or labels.json (also in "
        "labels/ or labels/unity/), or a COCO file (also in annotations/). Or set data.labels_file."
    )


def _json_files(root: Path) -> list[Path]:
    inner = (each for each in list_folders(root) if each.name.lower() in ("annotations", *SPLIT_WORDS))
    return [file for folder in (root, *inner) for file in sorted(folder.glob("[!.]*.[jJ][sS][oO][nN]"))]


def _split_of(file: Path, root: Path) -> str | None:
    """Return the split that a file's name or its folder's names."""
    words = re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(file.relative_to(root)))
    return next((SPLIT_WORDS[word] for word in map(str.lower, words) if word in SPLIT_WORDS), None)


def _has_own_split(files: Iterable[Path], root: Path) -> bool:
    return {"train", "val"} <= {_split_of(file, root) for file in files}


def _choose_coco(root: Path, candidates: list[Path], prefer_whole: bool) -> dict[str, LabelFile]:
    if named := [file for file in candidates if "keypoint" in file.name.lower()]:
        others = (file for file in candidates if not file.name.lower().startswith(OTHER_COCO_FILES))
        suffice = prefer_whole or _has_own_split(named, root)
        candidates = named if suffice else sorted({*named, *others})
    coco = [each for each in map(_parsed, candidates) if is_coco(each.contents)]
    _refuse_without_keypoints(coco)
    coco = [each for each in coco if not lacks_keypoints(each.contents)]
    if _has_own_split((each.path for each in coco), root):  # any other file is the whole that it was cut from
        coco = [each for each in coco if _split_of(each.path, root)]
    by_split = defaultdict(list)
    for each in coco:
        by_split[_split_of(each.path, root) or "train"].append(each)
    for split, rivals in by_split.items():
        if len(rivals) > 1:
            names = " and ".join(str(each.path) for each in rivals)
            raise UserError(
                f"{names} may {'both' if len(rivals) == 2 else 'all'} be the {split} labels. "
                "Set data.labels_file to one, or move the others out of the folder."
            )
    return {split: only for split, (only,) in by_split.items()}


def _refuse_without_keypoints(files: Sequence[LabelFile]) -> None:
    if files and all(is_coco(each.contents) and lacks_keypoints(each.contents) for each in files):
        raise DataError(
            f"{', '.join(str(each.path) for each in files)}: no annotation has keypoints. Export the labels as "
            "COCO keypoints, not as boxes or outlines alone."
        )
