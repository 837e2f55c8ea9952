"""Finds a DataModule's items under its roots, and keeps those that can be used."""

import gc
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from taskzoo.core.data.split_names import sort_by_folder
from taskzoo.core.items import Item
from taskzoo.errors import UserError
from taskzoo.io.files import is_folder
from taskzoo.io.images import LATER_SUFFIXES

if TYPE_CHECKING:
    from taskzoo.core.data import AnyData

log = logging.getLogger(__name__)

Splits = dict[str, list[Any]]
#: By an item's files, the folder above them whose name leaves their split in doubt.
Doubtful = dict[tuple[Path, ...], str]


def in_roots(data: "AnyData") -> tuple[Splits, Doubtful]:
    found: Splits = {}
    doubtful: Doubtful = {}
    if data.root is not None:
        found, doubtful = _discover(data, "data.root", data.root)
    elif data.demo:
        found = data.demo_items()
    elif data.val_root is None and data.test_root is None:
        raise UserError("No data was given. Name a folder with data.root=DIR, or try preset=demo.")
    for split, root in (("val", data.val_root), ("test", data.test_root)):
        if root is not None:
            inside, more = _discover(data, f"data.{split}_root", root)
            doubtful |= more
            found[split] = inside.get(split) or [item for items in inside.values() for item in items]
            # A validation folder inside data.root must not be trained on as well.
            taken = {item.files for item in found[split] if item.files}
            if root != data.root and "train" in found:
                found["train"] = [item for item in found["train"] if item.files not in taken]
    return found, doubtful


def _discover(data: "AnyData", key: str, root: Path) -> tuple[Splits, Doubtful]:
    if not is_folder(root):
        cause = "is a file" if root.exists() else "does not exist"
        is_compressed = root.name.lower().endswith((".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst"))
        advice = (
            "Decompress it to a plain .tar." if is_compressed else "Name the folder that holds your data."
        )
        raise UserError(f"{key}: {root} {cause}. {advice}")
    found = data.discover(root)
    doubtful: Doubtful = {}
    if data.listing_rules > 2 and data.follows_folder_names(found):
        found, doubtful = sort_by_folder(found, root, data.split_names)
    if not any(found.values()) and not data.problems:
        raise UserError(f"{key}: {root} holds no data for this task. See its page in docs/tasks/.")
    return found, doubtful


def usable_items(data: "AnyData") -> Splits:
    """Return what `find` gives, without the items that fail `check` or that the run's `listing_rules` lack."""
    if data.listing_rules < 3 and data.root is not None:
        log.info(
            "The run began with an earlier taskzoo, so the data is listed and paired as it was then. "
            "A new run, and eval with data.split=all, know more file types and namings."
        )

    def is_listed(item: Item) -> bool:
        return data.listing_rules > 1 or not any(file.suffix.lower() in LATER_SUFFIXES for file in item.files)

    collecting = gc.isenabled()
    gc.disable()  # with many files, the collector would scan the growing lists over and over
    try:
        return {split: data.usable(filter(is_listed, items)) for split, items in data.find().items()}
    finally:
        if collecting:
            gc.enable()


def shared_files(found: Splits) -> set[tuple[Path, ...]]:
    """Return the files that hold items of several sources, as a table does. Their bytes tell no item apart."""
    items = [item for part in found.values() for item in part]
    sources = {item.files: item.source for item in items}
    return {item.files for item in items if sources[item.files] != item.source}
