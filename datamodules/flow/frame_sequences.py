"""Pairs frames that come without true flow: each with the next of its sequence, or as the A and B of PIV."""

import logging
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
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
_ENDS_IN_LETTER = re.compile(r".*\d[\W_]?[ab]", re.IGNORECASE)
PAIRINGS = ("consecutive", "ab")


def pair_frames(
    listed: Sequence[Named], in_folders: Sequence[Named], pairing: str, report: Report
) -> list[FlowItem]:
    """Pair `listed` frames in their order, and the others within their folder and sequence.

    An item's source is the name of its sequence's first frame.
    """
    if pairing == "ab" and (by_letter := _pair_by_letter(in_folders, report)):
        return by_letter + pair_frames(listed, [], pairing, report)
    if pairing != "ab" and in_folders and all(_ENDS_IN_LETTER.fullmatch(file.stem) for _, file in in_folders):
        log.warning(
            "The frames are named like A and B pairs. To pair each A with its B, set data.pairing=ab."
        )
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
    if pairing != "ab" and (breaks := [pair for sequence in found for pair in _breaks(sequence)]):
        log.warning(
            "%d pair(s) are not numbered in step with the others, and may span a gap or two videos: %s. "
            "Keep each video in a folder of its own.",
            len(breaks),
            some(breaks),
        )
    items = []
    for sequence in (*given, *found):
        if len(sequence) == 1 or (pairing == "ab" and len(sequence) % 2):
            report(lone_frame(sequence[-1][1]))
        pairs = list(pairwise(sequence))[:: step_of(pairing)]
        items += [
            FlowItem(name, sequence[0][0], (file, after), "frames") for (name, file), (_, after) in pairs
        ]
    return items


def step_of(pairing: str) -> int:
    """Return how many frames lie between the start of one pair and that of the next."""
    return 2 if pairing == "ab" else 1


def _pair_by_letter(frames: Sequence[Named], report: Report) -> list[FlowItem]:
    """Pair the frames whose names or folders differ only by an A and a B, if that is how most are named."""
    files = {file for _, file in frames}
    items = []
    sources: dict[Path, str] = {}
    for name, file in frames:
        if partner := next((each for each in _with_b_for_a(file) if each in files), None):
            items.append(FlowItem(name, sources.setdefault(file.parent, name), (file, partner), "frames"))
    if 4 * len(items) <= len(frames):
        return []
    for file in sorted(files.difference(*(item.files for item in items))):
        report(DataError(f"{file} has no partner frame, whose name would differ by an A or a B. Restore it."))
    return items


def _with_b_for_a(file: Path) -> Iterator[Path]:
    """Yield `file` with one a of its stem or folder turned into a b, the last first."""
    text = str(file)
    for at in reversed(range(len(str(file.parent)) - len(file.parent.name), len(text) - len(file.suffix))):
        if text[at] in "aA":
            yield Path(text[:at] + ("b" if text[at] == "a" else "B") + text[at + 1 :])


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
