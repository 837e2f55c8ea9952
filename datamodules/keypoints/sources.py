"""Finds the samples that show one video, so that validation never sees a neighbour of a training frame."""

import logging
import posixpath
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from taskzoo.core.data.splitter import Place
from taskzoo.datamodules.keypoints.labels import KeypointItem, frame_name
from taskzoo.datamodules.keypoints.notes import printable
from taskzoo.datamodules.videos import GroupBy, find_videos, numbered_sequences, spans_in
from taskzoo.io.files import relative_name
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)


class Grouping(NamedTuple):
    """A source for each item, and what a source is, in the plural."""

    sources: list[str]
    unit: str


class Groupings:
    """The ways to group the items of one folder."""

    def __init__(self, items: Sequence[KeypointItem], root: Path, numbered: bool) -> None:
        self.items = items
        self.numbered = numbered
        self.by_image = Grouping([_image_name(item, root) for item in items], "images")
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
        groups = set(held_out) - set(self.by_image.sources)
        options = (*map(self.chosen, dict.fromkeys((group_by, *get_args(GroupBy)))), self.as_read)
        return max(options, key=lambda each: len(groups.intersection(each.sources)))

    def places(self, group_by: str, held_out: Sequence[str], reach: int | None) -> list[Place]:
        """Place each item in its video. `reach` frames on either side are too alike; None leaves them in no order."""
        images = self.by_image.sources
        grouping = self.matching(held_out, group_by) if held_out else self.chosen(group_by)
        sizes = Counter(dict(zip(images, grouping.sources, strict=True)).values())
        videos = {
            image: source for image, source in zip(images, grouping.sources, strict=True) if sizes[source] > 1
        }
        guessed: set[str] = set()
        if group_by == "auto" and grouping.sources == images:
            videos, guessed = find_videos(
                {image: item.files[0] for image, item in zip(images, self.items, strict=True)}
            )
        elif videos and not held_out:
            log.info(
                "The images form %s %s, each of which stays in one split: %s. If they are unrelated, set "
                "data.group_by=file.",
                *(f"{len(sizes):,}", grouping.unit, some(list(map(printable, sizes)))),
            )
        spans = {} if reach is None else spans_in(videos, reach)
        return [
            Place(source, image, spans.get(image), source in guessed)
            for image, own in zip(images, grouping.sources, strict=True)
            for source in [videos.get(image, own)]
        ]


def _image_name(item: KeypointItem, root: Path) -> str:
    return relative_name(item.files[0], root) if item.frame is None else frame_name(item.video, item.frame)


def warn_of_overlap(groupings: Groupings, group_by: str, train_count: int, has_one_root: bool) -> None:
    """Warn where the user's own split, or a stored one, parts a source. The first `train_count` items train."""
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
