"""The classes of `task.conditional=true`: finding them in the data, and reporting them."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from taskzoo.core.items import Item
from taskzoo.datamodules.diffusion.batch import ImageItem
from taskzoo.errors import DataError, Report, UserError
from taskzoo.io import packs
from taskzoo.io.files import natural_key
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)


def with_classes(
    items: Sequence[Item], names_split: Callable[[str], bool], report: Report | None
) -> list[ImageItem]:
    """Give each image of one split its first subfolder as its class. With `report`, packs are asked too."""
    paths = [item.name.split("/")[:-1] for item in items]
    # A class may be called train, but not where every folder beside it names a split too.
    if all(map(names_split, {"/".join(path[:1]) for path in paths})):
        paths = [path[1:] for path in paths]
    found = []
    for item, path in zip(items, paths, strict=True):
        stated = _stated_class(item.files[0], report) if report else None
        found.append(ImageItem(item.name, item.source, item.files, stated or (path[0] if path else None)))
    return found


def _stated_class(file: Path, report: Report) -> str | None:
    """Return the class that a pack states for a member, which counts before its subfolder."""
    try:
        return packs.class_of(file)
    except DataError as problem:
        report(problem)
        return None


def find_labels(items: Sequence[ImageItem]) -> dict[str, int]:
    names = {item.class_name for item in items if item.class_name is not None}
    if items and not names:
        raise UserError(
            f"task.conditional=true needs one subfolder for each class, and {items[0].files[0].parent} "
            "has none. Sort the images into subfolders, or set task.conditional=false. "
            "In a pack, a .cls field or a label column also gives the class."
        )
    return {name: label for label, name in enumerate(sorted(names, key=natural_key))}


def label_of(item: ImageItem, labels: Mapping[str, int]) -> int:
    where = item.files[0] if item.files else item.name
    if item.class_name is None:
        raise DataError(f"{where} lies outside the class subfolders. Move it into one.")
    if item.class_name not in labels:
        raise DataError(
            f"{where} has the class {item.class_name}, not one of the model's ({some(labels, 10)})."
        )
    return labels[item.class_name]


def report_classes(train: Sequence[ImageItem], labels: Mapping[str, int]) -> None:
    counts = Counter(item.class_name for item in train)
    sizes = [f"{name} ({counts[name]:,})" for name in labels]
    log.info("%d class(es), by subfolder, with their training images: %s.", len(sizes), some(sizes))
    if len(sizes) == 1:
        log.warning("There is only one class. If the classes lie inside its folder, name that as data.root.")
    if untrained := [name for name in labels if not counts[name]]:
        log.warning(
            "%d class(es) have no training image, and are not learnt: %s.", len(untrained), some(untrained)
        )
