"""What every reader of a label file works with."""

from typing import NamedTuple

from taskzoo.core.data.split_names import SplitNames
from taskzoo.datamodules.keypoints.frames import ImageFinder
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
    is_old_run: bool = False  # the samples must be those that the first listing rules gave
    is_stored_run: bool = False  # it began under earlier rules, so what they let pass must not stop it
    split_names: SplitNames = SplitNames()
