"""Pairs each frame that `predict` is given with the next one of its video."""

import logging
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from taskzoo.datamodules.flow.batch import FlowItem
from taskzoo.errors import DataError, Report
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)

#: An output's stem, and the frame's file.
Named = tuple[str, Path]

_SCENE = re.compile(r"(\d{5,6})_(?:10|11|img1|img2)")  # KITTI's and FlyingChairs'
_NUMBER = re.compile(r"[0-9]+")


def pair_frames(listed: Sequence[Named], in_folders: Sequence[Named], report: Report) -> list[FlowItem]:
    """Pair `listed` frames in their order, and the others within their folder and sequence."""
    folders = defaultdict(list)
    for frame in in_folders:
        folders[frame[1].parent].append(frame)
    are_scenes = all(_SCENE.fullmatch(file.stem) for _, file in listed)
    given = _sequences(listed) if are_scenes else [listed]
    found = [sequence for frames in folders.values() for sequence in _sequences(frames)]
    paired = {name for sequence in found for name, _ in sequence}
    if strays := [file for name, file in in_folders if name not in paired]:
        message = "Leaving out %d image(s) that are not named like the frames beside them: %s."
        log.warning(message, len(strays), some(strays))
    if breaks := [pair for sequence in found for pair in _breaks(sequence)]:
        log.warning(
            "%d pair(s) are not numbered in step with the others, and may span a gap or two videos: %s. "
            "Keep each video in a folder of its own.",
            len(breaks),
            some(breaks),
        )
    items = []
    for sequence in (*given, *found):
        if len(sequence) == 1:
            report(lone_frame(sequence[0][1]))
        items += [
            FlowItem(name, name, (file, after), "frames") for (name, file), (_, after) in pairwise(sequence)
        ]
    return items


def _sequences(frames: Sequence[Named]) -> list[Sequence[Named]]:
    """Divide frames by scene, or else by their names without numbers. Frames that fit nowhere are left out."""
    scenes = [_SCENE.fullmatch(file.stem) for _, file in frames]
    groups = defaultdict(list)
    if 2 * sum(map(bool, scenes)) > len(frames):
        for frame, scene in zip(frames, scenes, strict=True):
            if scene:
                groups[scene[1]].append(frame)
        return list(groups.values())
    for frame in frames:
        groups[_NUMBER.sub("#", frame[1].stem)].append(frame)
    sequences: list[Sequence[Named]] = [group for group in groups.values() if len(group) > 1]
    # Names such as `left` and `right` follow no pattern, and give only an order.
    return sequences if 2 * sum(map(len, sequences)) > len(frames) else [frames] * bool(frames)


def _breaks(sequence: Sequence[Named]) -> list[str]:
    """Name the neighbours whose numbers do not advance as most do."""
    numbers = [list(map(int, _NUMBER.findall(file.stem))) for _, file in sequence]
    steps = [tuple(b - a for a, b in zip(*pair, strict=False)) for pair in pairwise(numbers)]
    usual = statistics.mode(steps or [()])
    pairs = zip(pairwise(file for _, file in sequence), steps, strict=True)
    return [f"{first} to {second.name}" for (first, second), step in pairs if step != usual]


def lone_frame(file: Path) -> DataError:
    """Return the error for a frame that has no other to be paired with."""
    return DataError(f"{file} has no partner frame. Flow needs two or more frames in one folder.")
