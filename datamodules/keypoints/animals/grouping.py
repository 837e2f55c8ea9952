"""Joins the labelled animals of each frame into one item."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from taskzoo.datamodules.keypoints.labels import KeypointItem
from taskzoo.datamodules.keypoints.notes import Notes


def whole_frames(items: Iterable[KeypointItem], names: Sequence[str], notes: Notes) -> list[KeypointItem]:
    """Return each frame as its first animal's item, with all in `animals`. An animal has a position among `names`."""
    groups = defaultdict(list)
    for item in items:
        groups[item.image].append(item)
    frames = []
    for group in groups.values():
        animals = tuple(each for each in group if any(map(each.all_labels().get, names)))
        first = (animals or group)[0]
        if animals or first.labels:
            frames.append(replace(first, name=first.image_name, animals=animals))
        else:  # it may show animals that nobody has labelled yet, which must not be learnt as background
            notes.warn("{count} frame(s) have no label, and are left out: {some}.", first.image_name)
    return frames


def each_animal(items: Iterable[KeypointItem]) -> list[KeypointItem]:
    """Undo `whole_frames`. Other items stay as they are."""
    return [each for item in items for each in item.animals or (item,)]
