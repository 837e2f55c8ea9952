"""A folder of images: flat or nested, with or without subfolders for the splits."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from taskzoo.core.data.split_names import SPLIT_WORDS
from taskzoo.core.items import Item
from taskzoo.io.files import list_files, name_inputs, relative_name
from taskzoo.io.images import IMAGE_SUFFIXES
from taskzoo.io.kinds import some
from taskzoo.io.stems import ONE_IMAGE

log = logging.getLogger(__name__)

#: The names that decide a layout. `DataModule` then moves what lies in folders such as `val2017`.
SPLIT_FOLDERS = {word: split for word, split in SPLIT_WORDS.items() if not word.endswith("ing")}


def find_images(root: Path) -> dict[str, list[Item]]:
    """List the images under `root` by split, each its own source and named by its path from `root`."""
    return split_images(root, list_files(root, IMAGE_SUFFIXES))


def split_images(root: Path, files: Sequence[Path]) -> dict[str, list[Item]]:
    """Do what `find_images` does, for files that are listed already."""
    by_split: dict[str | None, list[Item]] = {}
    for file in files:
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
        unused = [item.files[0] for item in others]
        mention_unused(root, unused, "lie outside its split folders", "Move them into train/ to use them")
    elif others:
        found["train"] = others
    return found


def mention_unused(root: Path, files: Sequence[Path], why: str, advice: str) -> None:
    """Warn, in one line, of the `files` under `root` that are left out. Many are counted by folder."""
    names = [relative_name(file, root) for file in files]
    folders = Counter(name.rpartition("/")[0] for name in names)
    places = dict.fromkeys(
        f"{folders[folder]:,} in {folder}/" if folder and folders[folder] > 2 else name
        for name in names
        for folder in [name.rpartition("/")[0]]
    )
    if names:
        log.warning(
            "%s: leaving out %s file(s) that %s: %s. %s.", root, f"{len(names):,}", why, some(places), advice
        )


def input_images(inputs: Sequence[Path], outputs: Sequence[str] = ONE_IMAGE) -> list[Item]:
    """List the images that `predict` was given, each named by its stem in the patterns `outputs`."""
    return [Item(stem, stem, (file,)) for stem, file in name_inputs(inputs, IMAGE_SUFFIXES, outputs)]
