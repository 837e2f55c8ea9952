"""What every reader of a label file works with."""

from typing import NamedTuple

from taskzoo.core.data import LISTING_RULES
from taskzoo.core.data.split_names import SplitNames
from taskzoo.datamodules.keypoints.formats.image_finder import ImageFinder
from taskzoo.datamodules.keypoints.labels import Schema
from taskzoo.datamodules.keypoints.notes import Notes
from taskzoo.errors import Report


class Context(NamedTuple):
    """Where a reader finds images, and where it leaves all that is no item."""

    finder: ImageFinder
    schema: Schema  # gains the file's keypoints
    report: Report
    notes: Notes
    numbered: bool = False  # files whose names differ only in a closing number are frames of one video
    listing_rules: int = LISTING_RULES  # those that the run began under, whose samples it must keep
    split_names: SplitNames = SplitNames()
    finds_animals: bool = False  # each is cut out of its frame, so all of an object's points must lie on it

    @property
    def is_lenient(self) -> bool:
        """Whether a resumed run began under rules that accepted more labels, which must not stop it now."""
        return self.listing_rules < 3

    @property
    def uses_all_fields(self) -> bool:
        """Whether keyframes, relations, boxes outside groups and the like count, which earlier rules passed over."""
        return self.listing_rules > 3
