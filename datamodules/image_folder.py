"""A folder of images: flat or nested, with or without subfolders for the splits."""

import logging
from collections.abc import Sequence
from pathlib import Path

from taskzoo.core.items import Item
from taskzoo.io.files import list_files, name_inputs, relative_name
from taskzoo.io.images import IMAGE_SUFFIXES

log = logging.getLogger(__name__)

SPLIT_FOLDERS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def find_images(root: Path) -> dict[str, list[Item]]:
    """List the images under `root` by split, each its own source and named by its path from `root`."""
    by_split: dict[str | None, list[Item]] = {}
    for file in list_files(root, IMAGE_SUFFIXES):
        name = relative_name(file, root)
        folder, nested, _ = name.partition("/")
        split = SPLIT_FOLDERS.get(folder.lower()) if nested else None
        by_split.setdefault(split, []).append(Item(name, name, (file,)))
    others = by_split.pop(None, [])
    found = {str(split): items for split, items in by_split.items()}
    if others and found.keys() <= {"train"}:
        # With no val/ or test/ beside it, train/ may be a class like its neighbours: CIFAR-100 has trains.
        return {"train": others + found.get("train", [])}
    if others and "train" in found:
        log.warning(
            "%s: leaving out %d image(s) that lie outside its split folders, such as %s.",
            *(root, len(others), others[0].name),
        )
    elif others:
        found["train"] = others
    return found


def input_images(inputs: Sequence[Path]) -> list[Item]:
    """List the images that `predict` was given, each named by its output's stem."""
    return [Item(stem, stem, (file,)) for stem, file in name_inputs(inputs, IMAGE_SUFFIXES)]
