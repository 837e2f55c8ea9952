"""Finds the samples that show one video, so that validation never sees a neighbour of a training frame."""

import logging
import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from taskzoo.core.items import choose_held_out
from taskzoo.datamodules.keypoints.frames import NUMBERED
from taskzoo.datamodules.keypoints.labels import KeypointItem
from taskzoo.datamodules.keypoints.notes import printable
from taskzoo.io.files import relative_name
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)

SPLIT_BY = ("auto", "folder", "image")


class Grouping(NamedTuple):
    """A source for each item, and what a source is, in the plural."""

    sources: list[str]
    unit: str


class Groupings:
    """The ways to group the items of one folder."""

    def __init__(self, items: Sequence[KeypointItem], root: Path, numbered: bool) -> None:
        self.items = items
        self.numbered = numbered
        self.by_image = Grouping([relative_name(item.files[0], root) for item in items], "images")
        self.by_folder = Grouping(
            [posixpath.dirname(image) + "/" for image in self.by_image.sources], "folders"
        )
        self.as_read = Grouping([item.source for item in items], "videos")

    def chosen(self, split_by: str) -> Grouping:
        """Return the grouping that `data.split_by` asks for. It may have a single source."""
        if split_by != "auto":
            return self.by_folder if split_by == "folder" else self.by_image
        stated = [item.video for item in self.items]
        rest = [place for place, video in enumerate(stated) if video is None]
        guessed = self._guess(rest)
        sources = [video or source for video, source in zip(stated, guessed.sources, strict=True)]
        if len(rest) == len(stated):
            return Grouping(sources, guessed.unit)
        return Grouping(sources, f"videos and {guessed.unit}" if rest else "videos")

    def _guess(self, places: list[int]) -> Grouping:
        """Group by folder, or within a single folder by the name before the frame number, judging by `places`."""
        if self.numbered:
            return self.as_read
        images = self.by_image.sources
        folder_of = {images[place]: self.by_folder.sources[place] for place in places}
        folders = set(folder_of.values())
        if len(folders) > 1:
            return self.by_folder if len(folders) < len(folder_of) else self.by_image
        sizes = Counter(map(_series, folder_of))
        if sum(size > 1 for size in sizes.values()) < 2:
            return self.by_image
        return Grouping(
            [_series(image) if sizes[_series(image)] > 1 else image for image in images], "name series"
        )

    def matching(self, held_out: Sequence[str], split_by: str) -> Grouping:
        """Return the grouping whose sources a run has recorded, whatever would be chosen today."""
        options = (self.chosen(split_by), self.chosen("auto"), self.by_image, self.by_folder, self.as_read)
        return max(options, key=lambda each: len(set(each.sources) & set(held_out)))


def _series(image: str) -> str:
    """Return the pattern that clip_007.png shares with clip_008.png."""
    match = NUMBERED.fullmatch(posixpath.splitext(image)[0])
    return f"{match[1]}*" if match else image


def hold_out(
    groupings: Groupings, split_by: str, recorded: Sequence[str], fraction: float, seed: int
) -> tuple[list[KeypointItem], list[str]]:
    """Return the items with their sources, and the sources to hold out. Says how they were chosen."""
    wanted = groupings.chosen(split_by)
    if recorded:
        grouping = groupings.matching(recorded, split_by)
        held_out = list(recorded)
    else:
        grouping = wanted if len(set(wanted.sources)) > 1 else groupings.by_image
        held_out = choose_held_out(grouping.sources, fraction, seed)
        if grouping.sources != groupings.as_read.sources:
            held_out = _sparing_the_bulk(held_out, Counter(grouping.sources), fraction)
    _say(grouping, wanted, groupings.by_image, held_out, split_by)
    items = [
        item if item.source == source else replace(item, source=source)
        for item, source in zip(groupings.items, grouping.sources, strict=True)
    ]
    return items, held_out


def _sparing_the_bulk(held_out: list[str], sizes: Counter[str], fraction: float) -> list[str]:
    """Keep a source that holds most of the samples for training."""
    largest, size = sizes.most_common(1)[0]
    if size <= max(0.5, fraction) * sizes.total():
        return held_out
    return [source for source in held_out if source != largest] or [min(sorted(sizes), key=sizes.__getitem__)]


def _say(
    grouping: Grouping, wanted: Grouping, by_image: Grouping, held_out: list[str], split_by: str
) -> None:
    count = f"{len(held_out):,} of {len(set(grouping.sources)):,}"
    if grouping.sources != by_image.sources:
        log.info(
            "Validation holds out %s %s, since frames of one video must stay together: %s. "
            "If the images are unrelated, set data.split_by=image.",
            count,
            grouping.unit,
            some(list(map(printable, held_out))),
        )
    elif split_by == "image":
        log.info("Validation holds out %s images.", count)
    elif len(set(wanted.sources)) > 1 and wanted.sources != by_image.sources:
        log.warning(
            "Validation holds out %s images, as the run always has. Their %s are also trained on, which flatters "
            "the scores. A new run would keep them apart.",
            count,
            wanted.unit,
        )
    else:
        log.warning(
            "Validation holds out %s images, as the data shows no second video or folder of frames. If they are "
            "frames of one video, the scores flatter: name another video with data.val_root. If they are unrelated, "
            "data.split_by=image says so.",
            count,
        )


def warn_of_overlap(groupings: Groupings, split_by: str, train_count: int, has_one_root: bool) -> None:
    """Warn where the user's own split parts a source. The first `train_count` items are for training."""
    # Across two roots only stated videos compare, since equal names there are different files.
    stated = Grouping([item.video or "" for item in groupings.items], "videos")
    for sources, unit in (groupings.by_image, groupings.chosen(split_by)) if has_one_root else (stated,):
        if both := sorted((set(sources[:train_count]) & set(sources[train_count:])) - {""}):
            log.warning(
                "%d of the %s are in both training and validation, which can flatter the scores: %s.",
                len(both),
                unit,
                some(list(map(printable, both))),
            )
            return
