"""What the DataModules that read folders of images share: the split by video, and the start-up report."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from taskzoo.core.data import DataModule
from taskzoo.core.items import ItemT
from taskzoo.core.loading import BatchT
from taskzoo.datamodules.videos import find_videos, numbered_sequences, sequence_of
from taskzoo.errors import check_choice
from taskzoo.io.images import IMAGE_SUFFIXES, LATER_SUFFIXES, ImageInfo, probe_image
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)

_HELD_OUT_WORD = re.compile(r"(?<![a-z])(val|valid|validation|test|testing|eval|holdout)(?![a-z])", re.I)
ALPHA_DROPPED = "have an alpha channel, which is dropped; the colours under it count as they are stored"


class FolderData(DataModule[ItemT, BatchT]):
    """Holds out whole videos, and says what it assumed about the files.

    Args:
        group_by: what stays together when validation data is held out. `file` is each file by itself,
            `sequence` the files of a folder that differ only in a number, and `folder` each folder. `auto` takes
            sequences whose names or pictures show them to be videos.
        **shared: the folders, splits and loader settings of `DataModule`.
    """

    fixed_on_resume: ClassVar[tuple[str, ...]] = ("group_by",)
    #: Whether a source with a name such as `frame_07` or `video2/07` is one frame of a video.
    names_tell_videos: ClassVar[bool] = True

    def __init__(self, group_by: str = "auto", **shared: Any) -> None:
        super().__init__(**shared)
        check_choice("data.group_by", group_by, ("auto", "file", "sequence", "folder"))
        self.group_by = group_by
        self._remarks: dict[str, dict[Path, None]] = defaultdict(dict)
        self._predicting = False

    @property
    def image_suffixes(self) -> list[str]:
        """The suffixes to list, which are fewer for a run that began before the later ones were read."""
        return [suffix for suffix in IMAGE_SUFFIXES if self.listing_rules > 1 or suffix not in LATER_SUFFIXES]

    # The report.

    def remark(self, file: Path, text: str) -> None:
        """Note how a usable file is changed. The report has one line for each `text`: `3 image(s) <text>`."""
        if not self._predicting:
            self._remarks[text][file] = None

    def probe(self, file: Path) -> ImageInfo:
        """Read an image's header, and remark on its transparency."""
        info = probe_image(file)
        if info.has_alpha:
            self.remark(file, ALPHA_DROPPED)
        return info

    def settle_problems(self) -> None:
        for text, files in self._remarks.items():
            log.warning("%s image(s) %s: %s.", f"{len(files):,}", text, some(files))
        self._remarks.clear()
        super().settle_problems()

    def prepare_predicting(self, inputs: Sequence[Path], count: int | None = None) -> None:
        self._predicting = True
        try:
            super().prepare_predicting(inputs, count)
        finally:
            self._predicting = False

    # The split.

    def may_be_frame(self, item: ItemT) -> bool:
        """Whether the source of `item` may be only one frame of a video."""
        return bool(item.files)

    def class_of(self, item: ItemT) -> str | None:
        """The part of the data that `item` belongs to, of which none may be held out whole."""
        return None

    def divide(self, found: dict[str, list[ItemT]], held_out: Sequence[str] = ()) -> None:
        train = found.get("train", [])
        if train and not found.get("val") and self.val_root is None:
            train, held_out = self._as_recorded(train, held_out) if held_out else self._grouped(train)
            found = found | {"train": train}
        super().divide(found, held_out)
        self._report_split()

    def _as_recorded(self, items: list[ItemT], held_out: Sequence[str]) -> tuple[list[ItemT], Sequence[str]]:
        """Give items the sources that a run held out, however it grouped them."""
        groups = set(held_out) - {item.source for item in items}
        sources = {
            item.source: group
            for item in (items if groups else ())
            for group in groups & {sequence_of(item.source), _folder_of(item.source)}
        }
        return _with_sources(items, sources), held_out

    def _grouped(self, items: list[ItemT]) -> tuple[list[ItemT], Sequence[str]]:
        """Return the items with their videos as sources, and the sources to hold out if there are videos."""
        videos = self._videos(items)
        if not videos:
            return items, ()
        names = list(dict.fromkeys(videos[item.source] for item in items if item.source in videos))
        log.info(
            "data.group_by=%s takes %s file(s) for %s video(s) or scene(s), where # is a frame's number: %s. "
            "data.group_by=file splits them.",
            self.group_by,
            f"{len(videos):,}",
            f"{len(names):,}",
            some(names),
        )
        grouped = _with_sources(items, videos)
        if self.folds:  # each video has its turn, however long it is
            return grouped, ()
        sizes = Counter((self.class_of(item), item.source) for item in grouped)
        classes = Counter(map(self.class_of, grouped))
        largest = {source for (name, source), size in sizes.items() if size > classes[name] / 2} & set(names)
        others = [item.source for item in grouped if item.source not in largest]
        if len(others) < self.val_fraction / 2 * len(items):
            return items, self._ends_of(largest, videos)
        if len(set(others)) == 1:
            return grouped, others[:1]
        return grouped, self.choose_sources(others)

    def _videos(self, items: list[ItemT]) -> dict[str, str]:
        files = {item.source: item.files[0] for item in items if self.may_be_frame(item)}
        if self.group_by == "auto":
            return find_videos(files, self.names_tell_videos)
        if self.group_by == "sequence":
            return {name: key for key, names in numbered_sequences(list(files)).items() for name in names}
        return {name: _folder_of(name) for name in files} if self.group_by == "folder" else {}

    def _ends_of(self, chosen: set[str], videos: dict[str, str]) -> list[str]:
        """Return the last frames of the `chosen` videos, which are the least like those trained on."""
        frames = defaultdict(list)
        for name, video in videos.items():
            frames[video].append(name)
        log.warning(
            "There are too few videos to hold one out, so validation takes the last frames, up to %s. They "
            "resemble the training frames, which flatters the scores. Name other footage with data.val_root.",
            some([frames[video][-1] for video in sorted(chosen)]),
        )
        ends = (frames[video][1:][-math.ceil(self.val_fraction * len(frames[video])) :] for video in chosen)
        return sorted(name for end in ends for name in end)

    def _report_split(self) -> None:
        train = self.items["train"]
        if self.root is None or not train[0].files:
            return
        if self.held_out:
            origin = f"from {len(self.held_out):,} source(s) that are held out ({some(self.held_out)})"
        else:
            origin = f"such as {self.items['val'][0].name}"
        tested = (
            f" {len(self.items['test']):,} more are kept for eval data.split=test."
            if self.items.get("test")
            else ""
        )
        log.info("Validation has %s sample(s), %s.%s", f"{len(self.items['val']):,}", origin, tested)
        folders = dict.fromkeys(map(_folder_of, (item.name for item in train)))
        if suspects := [folder for folder in folders if _HELD_OUT_WORD.search(folder)]:
            log.warning(
                "%d folder(s) are trained on, although their names suggest validation or test data: %s. "
                "Name such data with data.val_root or data.test_root.",
                len(suspects),
                some(suspects),
            )


def _folder_of(name: str) -> str:
    return f"{name.rpartition('/')[0] or '.'}/"


def _with_sources(items: list[ItemT], sources: dict[str, str]) -> list[ItemT]:
    return [replace(item, source=sources[item.source]) if item.source in sources else item for item in items]
