"""Chooses a folder's Unity or COCO label files by their names, and reads them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from taskzoo.core.data import SPLITS
from taskzoo.datamodules.keypoints.formats.coco import is_coco, lacks_keypoints, read_coco
from taskzoo.datamodules.keypoints.formats.context import Context
from taskzoo.datamodules.keypoints.formats.image_finder import in_usual_places
from taskzoo.datamodules.keypoints.formats.unity import find_unity_files, read_labels_json, read_unity
from taskzoo.datamodules.keypoints.labels import KeypointItem
from taskzoo.errors import DataError, UserError
from taskzoo.io.files import relative_name

#: What lies beside the keypoints in COCO's own download. These are too large to parse for nothing.
OTHER_COCO_FILES = ("captions_", "instances_", "stuff_", "panoptic_", "image_info_")
KEYS_FILE = "keys.json"


class LabelFile(NamedTuple):
    """A parsed label file."""

    path: Path
    contents: Any


def read(files: dict[str, LabelFile], label_format: str, context: Context) -> dict[str, list[KeypointItem]]:
    """Return the items of each split's file."""
    root = context.finder.root
    if len(files) == 1 and context.is_lenient:  # then a single file was trained on, whatever its name
        files = {"train": next(iter(files.values()))}
    _refuse_without_keypoints(list(files.values()))

    found = {}
    for split in (split for split in SPLITS if split in files):
        path, contents = files[split]
        coco = label_format == "coco" or (label_format == "auto" and is_coco(contents))
        role = f"as {split}" if list(files) != ["train"] else "with no split of its own"
        context.notes.guess(
            "Labels: {some}.", f"{relative_name(path, root)} ({'COCO' if coco else 'Unity'}) {role}"
        )
        found[split] = read_coco(path, contents, context) if coco else read_unity(path, contents, context)
    used = {each.path.resolve() for each in files.values()}
    unread = (
        each for each in context.finder.json_files if each.name != KEYS_FILE and each.resolve() not in used
    )
    context.notes.warn(
        "{count} JSON file(s) are not used as labels: {some}. data.labels_file chooses one.",
        *(relative_name(each, root) for each in unread),
    )
    return found


def parsed(path: Path) -> LabelFile:
    return LabelFile(path, read_labels_json(path))


def choose(context: Context, label_format: str) -> dict[str, LabelFile]:
    """Return each split's file, or nothing if the folder has neither format."""
    root = context.finder.root
    # Under the first listing rules labels.json, or a file with keypoint in its name, hid all others.
    prefer_whole = context.listing_rules < 2
    unity = {} if label_format == "coco" else find_unity_files(root)
    candidates = [] if label_format == "unity" else in_usual_places(root, ".json")
    # Any tool may call its export labels.json, so that name does not hide the user's own split.
    is_plain = [file.name.lower() for file in unity.values()] == ["labels.json"]
    if is_plain and not prefer_whole and _has_own_split(candidates, context):
        files = _choose_coco(context, candidates, prefer_whole)
        if "val" in files:
            return files
    if len(unity) == 1 and not context.split_names.words_in(next(iter(unity.values())).name):
        unity = {"train": next(iter(unity.values()))}  # data.train_on names it
    if unity:
        return {split: parsed(file) for split, file in unity.items()}
    return _choose_coco(context, candidates, prefer_whole)


def _split_of(file: Path, context: Context) -> str | None:
    return context.split_names.of_labels(relative_name(file, context.finder.root))


def _has_own_split(files: Iterable[Path], context: Context) -> bool:
    # Among these may be files of scores, such as eval.json, which must raise no doubt.
    names = (relative_name(file, context.finder.root) for file in files)
    return {"train", "val"} <= {context.split_names.of_labels(name, may_doubt=False) for name in names}


def _choose_coco(context: Context, candidates: list[Path], prefer_whole: bool) -> dict[str, LabelFile]:
    if named := [file for file in candidates if "keypoint" in file.name.lower()]:
        others = (file for file in candidates if not file.name.lower().startswith(OTHER_COCO_FILES))
        suffice = prefer_whole or _has_own_split(named, context)
        candidates = named if suffice else sorted({*named, *others})
    coco = [each for each in map(parsed, candidates) if is_coco(each.contents)]
    _refuse_without_keypoints(coco)
    coco = [each for each in coco if not lacks_keypoints(each.contents)]
    if _has_own_split(
        (each.path for each in coco), context
    ):  # any other file is the whole that it was cut from
        coco = [each for each in coco if _split_of(each.path, context)]
    by_split = defaultdict(list)
    for each in coco:
        by_split[_split_of(each.path, context) or "train"].append(each)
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
