"""Pairs frames that come without true flow: each with the next of its sequence, or as the A and B of PIV."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

from taskzoo.core.data import LISTING_RULES
from taskzoo.datamodules.flow.batch import FlowItem, Named
from taskzoo.datamodules.flow.double_frames import NUMBER, folder_of, pair_by_letter, pair_double_frames
from taskzoo.errors import DataError, Report, UserError
from taskzoo.io.files import natural_key
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)

_SCENE = re.compile(r"(\d{5,6})_(?:10|11|img1|img2)")  # KITTI's and FlyingChairs'
_DECIMAL = re.compile(r"[0-9]+(?:\.[0-9]+)?")
#: As in `2024-05-31_23-59`, `20240531T235959.25` or `20240531`, with no other number after it.
_DATE = re.compile(
    r"(?<!\d)((?:19|20)\d\d)\D?(\d\d)\D?(\d\d)(?:\D?(\d\d)(?:\D?(\d\d)(?:\D?(\d\d)(?:\.(\d+))?)?)?)?\D*$"
)
_COUNTER = re.compile(r"(?<!cam)(?<!camera)(?<![0-9])([0-9]+)", re.IGNORECASE)
#: A step this many times the usual one is a gap.
GAP_FACTOR = 1.5


def pair_frames(
    listed: Sequence[Named],
    in_folders: Sequence[Named],
    pairing: str,
    report: Report,
    rules: int = LISTING_RULES,
    is_piv: bool = False,
) -> list[FlowItem]:
    """Pair double frames by their names, other `listed` frames in their order, and the rest within their sequence.

    An item's source is the name of its sequence's first frame. Under the earlier listing `rules` of a stored run,
    pairs may span gaps and A frames may be paired with each other.
    """
    items: list[FlowItem] = []
    if rules > 3:
        items, in_folders = _double_frames(in_folders, report)
        if len(listed) > 3:
            more, listed = _double_frames(listed, report)
            items += more
        if pairing != "ab":
            _doubt_letters(in_folders, is_piv)
    if pairing == "ab" and (by_letter := pair_by_letter(in_folders, report)):
        items, in_folders = items + by_letter, []
    return items + _pair_in_turn(listed, in_folders, pairing, report, keeps_gaps=rules < 3)


def _double_frames(frames: Sequence[Named], report: Report) -> tuple[list[FlowItem], list[Named]]:
    """Return their pairs, and the frames that are still to be paired. A few others beside them are strays."""
    scenes = {frame for frame in frames if _SCENE.fullmatch(frame[1].stem)}  # each is a source of its own
    items, others = pair_double_frames([frame for frame in frames if frame not in scenes], report)
    if items:
        first, second = items[0].files
        log.info("%d pair(s) are named as double frames, such as %s and %s.", len(items), first, second.name)
    balance = Counter(folder_of(file) for item in items for file in item.files)
    balance.subtract(folder_of(file) for _, file in others)
    _mention_strays([file for _, file in others if balance[folder_of(file)] > 0])
    kept = scenes.union(frame for frame in others if balance[folder_of(frame[1])] <= 0)
    return items, [frame for frame in frames if frame in kept]


def _doubt_letters(frames: Sequence[Named], is_piv: bool) -> None:
    """Names such as `A/007` and `B/007` are two exposures or two cameras, and nothing in the files tells which."""
    if len(pairs := pair_by_letter(frames, lambda problem: None)) > 1:
        first, second = pairs[0].files
        doubt = f"{first} and {second} may be the two exposures of a pair. If so, set data.pairing=ab."
        if is_piv:
            raise UserError(
                f"{doubt} If they come from two cameras, predict each camera's frames by themselves."
            )
        log.warning("%s Each is now paired with its next frame.", doubt)


def _mention_strays(files: Sequence[Path]) -> None:
    if files:
        message = "Leaving out %d image(s) that are not named like the frames beside them: %s."
        log.warning(message, len(files), some(files))


def _pair_in_turn(
    listed: Sequence[Named], in_folders: Sequence[Named], pairing: str, report: Report, keeps_gaps: bool
) -> list[FlowItem]:
    folders = defaultdict(list)
    for frame in in_folders:
        folders[folder_of(frame[1])].append(frame)
    are_scenes = all(_SCENE.fullmatch(file.stem) for _, file in listed)
    given = _sequences(listed) if are_scenes else [listed]
    found = [sequence for frames in folders.values() for sequence in _sequences(frames)]
    paired = {name for sequence in found for name, _ in sequence}
    _mention_strays([file for name, file in in_folders if name not in paired])
    items = [item for sequence in given for item in _pairs(sequence, pairing, report)]
    gaps = []
    for sequence in found:
        pairs = _pairs(sequence, pairing, report)
        for item, spans_gap in zip(pairs, _span_gaps(pairs), strict=True):
            if spans_gap and not keeps_gaps:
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


def step_of(pairing: str) -> int:
    """Return how many frames lie between the start of one pair and that of the next."""
    return 2 if pairing == "ab" else 1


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
        groups[NUMBER.sub("#", frame[1].stem)].append(frame)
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


def runs_of(names: Sequence[str]) -> list[list[str]]:
    """Group the names of pairs by recording: those of one folder that differ only in their counter or their time.

    The counter is the last number that varies, and not a camera's. Where its values repeat, as in `run1_001` and
    `run2_001`, the other numbers tell the runs apart.
    """
    alike: dict[object, dict[str, list[str]]] = defaultdict(dict)
    for name in sorted(names, key=natural_key):
        folder, _, stem = name.rpartition("/")
        # A date and time count as one number.
        parts = _COUNTER.split(_DATE.sub(lambda date: "".join(filter(None, date.groups())), stem))
        alike[folder, *parts[::2]][name] = parts[1::2]
    runs = defaultdict(list)
    for pattern, numbers in alike.items():
        counts = [len(set(column)) for column in zip(*numbers.values(), strict=True)]
        counter = max((at for at, count in enumerate(counts) if count > 1), default=0)
        repeats = bool(counts) and counts[counter] < len(numbers)
        for name, its in numbers.items():
            runs[pattern, *(its[:counter] if repeats else ())].append(name)
    return list(runs.values())


def lone_frame(file: Path) -> DataError:
    """Return the error for a frame that has no other to be paired with."""
    return DataError(f"{file} has no partner frame. Flow needs two or more frames in one folder.")
