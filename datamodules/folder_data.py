"""What the DataModules that read folders of images share: the split by video, and the start-up report."""

import logging
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from taskzoo.core.bounds import bounded
from taskzoo.core.data import DataModule
from taskzoo.core.data.samples import BatchT
from taskzoo.core.data.seen import Content
from taskzoo.core.data.splitter import Place
from taskzoo.core.items import ItemT
from taskzoo.datamodules.videos import GroupBy, Videos, find_videos, numbered_sequences, sequence_of, spans_in
from taskzoo.io.images import IMAGE_SUFFIXES, LATER_SUFFIXES, ImageInfo, probe_image
from taskzoo.io.kinds import some
from taskzoo.io.limits import members

log = logging.getLogger(__name__)

ALPHA_DROPPED = "have an alpha channel, which is dropped; the colours under it count as they are stored"


class FolderData(DataModule[ItemT, BatchT]):
    """Holds out whole videos, and says what it assumed about the files.

    Args:
        group_by: what stays together when validation data is held out. `file` is each file by itself,
            `sequence` the files of a folder that differ only in a number, and `folder` each folder. `auto` keeps
            a sequence together if its names or pictures suggest a video.
        **shared: the folders, splits and loader settings of `DataModule`.
    """

    fixed_on_resume: ClassVar[tuple[str, ...]] = ("group_by",)
    #: Whether a source with a name such as `frame_07` or `video2/07` is one frame of a video.
    names_tell_videos: ClassVar[bool] = True

    @bounded("data")
    def __init__(self, *, group_by: GroupBy = "auto", **shared: Any) -> None:
        super().__init__(**shared)
        self.group_by = group_by
        self._remarks: dict[str, dict[Path, None]] = defaultdict(dict)
        self._predicting = False

    @property
    def image_suffixes(self) -> list[str]:
        """The suffixes to list, which are fewer for a run that began before the later ones were read."""
        return [suffix for suffix in IMAGE_SUFFIXES if self.listing_rules > 1 or suffix not in LATER_SUFFIXES]

    def listed_from(self) -> list[Path]:
        roots = [root for root in (self.root, self.val_root, self.test_root) if root is not None]
        return list(dict.fromkeys([*roots, *_paths_in(self._built_with)])) if self.root else []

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

    def contents(self, item: ItemT) -> Sequence[Content]:
        """The first file is the picture. Any other is made from it, or is its label."""
        return [files[:1] for files in super().contents(item)]

    def places(self, items: Sequence[ItemT], held_out: Sequence[str]) -> list[Place]:
        files = {item.source: item.files[0] for item in items if self.may_be_frame(item)}
        videos, are_guessed = self._videos(files) if self.listing_rules > 2 or not held_out else ({}, set())
        if videos and not held_out:
            names = list(dict.fromkeys(videos.values()))
            log.info(
                "data.group_by=%s takes %s file(s) for %s video(s) or scene(s), where # is a frame's number: %s. "
                "data.group_by=file splits them.",
                *(self.group_by, f"{len(videos):,}", f"{len(names):,}", some(names)),
            )
        # A run keeps the groups that it has recorded, however the files would be grouped now.
        if groups := set(held_out) - {item.source for item in items}:
            videos |= {
                name: group for name in files for group in groups & {sequence_of(name), _folder_of(name)}
            }
        spans = spans_in(videos) if self.listing_rules > 2 or not held_out else {}
        return [
            Place(source, item.source, spans.get(item.source), source in are_guessed, self.class_of(item))
            for item in items
            for source in [videos.get(item.source, item.source)]
        ]

    def _videos(self, files: Mapping[str, Path]) -> Videos:
        if self.group_by == "auto":
            return find_videos(files, self.names_tell_videos)
        if self.group_by == "sequence":
            sequences = numbered_sequences(list(files))
            return Videos({name: key for key, names in sequences.items() for name in names}, set())
        return Videos({name: _folder_of(name) for name in files} if self.group_by == "folder" else {}, set())


def _paths_in(value: object) -> list[Path]:
    """Return the existing files and folders among the arguments, such as `lr_root`."""
    if isinstance(value, str):
        return [Path(value).expanduser()] if os.path.exists(os.path.expanduser(value)) else []
    return [path for each in members(value) for path in _paths_in(each)]


def _folder_of(name: str) -> str:
    return f"{name.rpartition('/')[0] or '.'}/"
