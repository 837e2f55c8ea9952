"""Finds the samples that show one video, so that validation never sees a neighbour of a training frame."""

import logging
import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from taskzoo.core.data import AnyData
from taskzoo.datamodules.keypoints.labels import KeypointItem
from taskzoo.datamodules.keypoints.notes import printable
from taskzoo.datamodules.videos import numbered_sequences
from taskzoo.io.files import relative_name
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)

GROUP_BY = ("auto", "file", "sequence", "folder")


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

    def chosen(self, group_by: str) -> Grouping:
        """Return the grouping that `data.group_by` asks for. It may have a single source."""
        if group_by == "sequence":
            return self._by_sequence(numbered_sequences(list(dict.fromkeys(self.by_image.sources))))
        if group_by != "auto":
            return self.by_folder if group_by == "folder" else self.by_image
        stated = [item.video for item in self.items]
        rest = [place for place, video in enumerate(stated) if video is None]
        guessed = self._guess(rest)
        sources = [video or source for video, source in zip(stated, guessed.sources, strict=True)]
        if len(rest) == len(stated):
            return Grouping(sources, guessed.unit)
        return Grouping(sources, f"videos and {guessed.unit}" if rest else "videos")

    def _guess(self, places: list[int]) -> Grouping:
        """Group by folder, or within a single folder by numbered sequence, judging by `places`."""
        if self.numbered:
            return self.as_read
        images = self.by_image.sources
        folder_of = {images[place]: self.by_folder.sources[place] for place in places}
        folders = set(folder_of.values())
        if len(folders) > 1:
            return self.by_folder if len(folders) < len(folder_of) else self.by_image
        sequences = numbered_sequences(list(folder_of))
        return self._by_sequence(sequences) if len(sequences) > 1 else self.by_image

    def _by_sequence(self, sequences: dict[str, list[str]]) -> Grouping:
        sequence_of = {image: sequence for sequence, images in sequences.items() for image in images}
        return Grouping([sequence_of.get(image, image) for image in self.by_image.sources], "sequences")

    def matching(self, held_out: Sequence[str], group_by: str) -> Grouping:
        """Return the grouping whose sources a run has recorded, whatever would be chosen today."""
        options = (*map(self.chosen, dict.fromkeys((group_by, *GROUP_BY))), self.as_read)
        return max(options, key=lambda each: len(set(each.sources) & set(held_out)))


def hold_out(
    groupings: Groupings, group_by: str, recorded: Sequence[str], data: AnyData
) -> tuple[list[KeypointItem], list[str]]:
    """Return the items with their sources, and the sources to hold out. Says how they were chosen."""
    wanted = groupings.chosen(group_by)
    if recorded:
        grouping = groupings.matching(recorded, group_by)
        held_out = list(recorded)
    else:
        grouping = wanted if len(set(wanted.sources)) > 1 else groupings.by_image
        held_out = data.choose_sources(grouping.sources)
        if grouping.sources != groupings.as_read.sources and not data.folds:
            held_out = _sparing_the_bulk(held_out, Counter(grouping.sources), data.val_fraction)
    _say(grouping, wanted, groupings.by_image, held_out, group_by)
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
    grouping: Grouping, wanted: Grouping, by_image: Grouping, held_out: list[str], group_by: str
) -> None:
    count = f"{len(held_out):,} of {len(set(grouping.sources)):,}"
    if grouping.sources != by_image.sources:
        log.info(
            "Validation holds out %s %s, since frames of one video must stay together: %s. "
            "If the images are unrelated, set data.group_by=file.",
            count,
            grouping.unit,
            some(list(map(printable, held_out))),
        )
    elif group_by == "file":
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
            "data.group_by=file says so.",
            count,
        )


def warn_of_overlap(groupings: Groupings, group_by: str, train_count: int, has_one_root: bool) -> None:
    """Warn where the user's own split parts a source. The first `train_count` items are for training."""
    # Across two roots only stated videos compare, since equal names there are different files.
    stated = Grouping([item.video or "" for item in groupings.items], "videos")
    for sources, unit in (groupings.by_image, groupings.chosen(group_by)) if has_one_root else (stated,):
        if both := sorted((set(sources[:train_count]) & set(sources[train_count:])) - {""}):
            log.warning(
                "%d of the %s are in both training and validation, which can flatter the scores: %s.",
                len(both),
                unit,
                some(list(map(printable, both))),
            )
            return
