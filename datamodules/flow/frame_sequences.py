"""Pairs frames that come without true flow: each with the next of its sequence, or as the A and B of PIV."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

from taskzoo.datamodules.flow.batch import FlowItem
from taskzoo.errors import DataError, Report, UserError
from taskzoo.io.files import as_unpacked
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)

#: An output's stem, and the frame's file.
Named = tuple[str, Path]

_SCENE = re.compile(r"(\d{5,6})_(?:10|11|img1|img2)")  # KITTI's and FlyingChairs'
_NUMBER = re.compile(r"[0-9]+")
_DECIMAL = re.compile(r"[0-9]+(?:\.[0-9]+)?")
#: As in `2024-05-31_23-59`, `20240531T235959.25` or `20240531`, with no other number after it.
_DATE = re.compile(
    r"(?<!\d)((?:19|20)\d\d)\D?(\d\d)\D?(\d\d)(?:\D?(\d\d)(?:\D?(\d\d)(?:\D?(\d\d)(?:\.(\d+))?)?)?)?\D*$"
)
_ENDS_IN_LETTER = re.compile(r".*\d[\W_]?[ab]", re.IGNORECASE)
#: A step this many times the usual one is a gap.
GAP_FACTOR = 1.5


def pair_frames(
    listed: Sequence[Named], in_folders: Sequence[Named], pairing: str, report: Report, strict: bool = True
) -> list[FlowItem]:
    """Pair `listed` frames in their order, and the others within their folder and sequence.

    An item's source is the name of its sequence's first frame. Unless `strict`, which runs that began under
    earlier listing rules are not, pairs may span gaps and A frames may be paired with each other.
    """
    if pairing == "ab" and (by_letter := _pair_by_letter(in_folders, report)):
        return by_letter + pair_frames(listed, [], pairing, report)
    folders = defaultdict(list)
    for frame in in_folders:
        folders[Path(as_unpacked(frame[1])).parent].append(frame)
    if strict and pairing != "ab":
        for frames in folders.values():
            _refuse_ab_names(frames)
    are_scenes = all(_SCENE.fullmatch(file.stem) for _, file in listed)
    given = _sequences(listed) if are_scenes else [listed]
    found = [sequence for frames in folders.values() for sequence in _sequences(frames)]
    paired = {name for sequence in found for name, _ in sequence}
    if strays := [file for name, file in in_folders if name not in paired]:
        message = "Leaving out %d image(s) that are not named like the frames beside them: %s."
        log.warning(message, len(strays), some(strays))
    items = [item for sequence in given for item in _pairs(sequence, pairing, report)]
    gaps = []
    for sequence in found:
        pairs = _pairs(sequence, pairing, report)
        for item, spans_gap in zip(pairs, _span_gaps(pairs), strict=True):
            if strict and spans_gap:
                gaps.append(f"{item.files[0]} to {item.files[1].name}")
            else:
                items.append(item)
    if gaps and pairing == "ab":
        raise UserError(
            f"A frame is missing from {gaps[0]}, so later pairs would mix a B with the next A. Restore it, or "
            "remove its partner."
        )
    if gaps:
        message = "Leaving out %d pair(s) whose numbers span a gap or two videos: %s."
        log.warning(message, len(gaps), some(gaps))
    return items


def _pairs(sequence: Sequence[Named], pairing: str, report: Report) -> list[FlowItem]:
    if len(sequence) == 1 or (pairing == "ab" and len(sequence) % 2):
        report(lone_frame(sequence[-1][1]))
    pairs = list(pairwise(sequence))[:: step_of(pairing)]
    return [FlowItem(name, sequence[0][0], (file, after), "frames") for (name, file), (_, after) in pairs]


def _refuse_ab_names(frames: Sequence[Named]) -> None:
    """Such names are PIV's pairs or two cameras, and nothing in the files tells which."""
    lettered = [frame for frame in frames if _ENDS_IN_LETTER.fullmatch(frame[1].stem)]
    pairs = _pair_by_letter(lettered, lambda problem: None) if 2 * len(lettered) > len(frames) else []
    if len(pairs) > 1:
        first, second = pairs[0].files
        raise UserError(
            f"{first} and {second.name} are named like the A and B of a pair. To pair them, set data.pairing=ab. "
            "If they come from two cameras, keep each in a folder of its own."
        )


def step_of(pairing: str) -> int:
    """Return how many frames lie between the start of one pair and that of the next."""
    return 2 if pairing == "ab" else 1


def _pair_by_letter(frames: Sequence[Named], report: Report) -> list[FlowItem]:
    """Pair the frames whose names or folders differ only by an A and a B, if that is how most are named."""
    files = {Path(as_unpacked(file)): file for _, file in frames}
    items = []
    sources: dict[Path, str] = {}
    for name, file in frames:
        place = Path(as_unpacked(file))
        if partner := next((files[each] for each in _with_b_for_a(place) if each in files), None):
            items.append(FlowItem(name, sources.setdefault(place.parent, name), (file, partner), "frames"))
    if 4 * len(items) <= len(frames):
        return []
    for file in sorted(set(files.values()).difference(*(item.files for item in items))):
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


def _span_gaps(pairs: Sequence[FlowItem]) -> list[bool]:
    """Tell for each pair whether a number in its names moves much further than in most."""
    stems = [file.stem for item in pairs for file in item.files]
    try:
        places = [[_seconds(stem)] for stem in stems]
    except ValueError:
        places = [list(map(float, _DECIMAL.findall(stem))) for stem in stems]
    steps = [
        [abs(b - a) for a, b in zip(first, second, strict=False)]
        for first, second in zip(places[::2], places[1::2], strict=True)
    ]
    usual = sorted(steps)[(len(steps) - 1) // 2] if steps else []
    return [any(ours > GAP_FACTOR * most for ours, most in zip(step, usual, strict=False)) for step in steps]


def _seconds(stem: str) -> float:
    """Read a date and time, whose digits jump at each full minute, hour and month."""
    if not (match := _DATE.search(stem)):
        raise ValueError(stem)
    year, month, day, hour, minute, second = (int(part or 0) for part in match.groups()[:6])
    start = datetime(year, month, day, hour, minute, second, tzinfo=UTC)
    return start.timestamp() + float(f"0.{match[7] or 0}")


def lone_frame(file: Path) -> DataError:
    """Return the error for a frame that has no other to be paired with."""
    return DataError(f"{file} has no partner frame. Flow needs two or more frames in one folder.")
