"""Knows the two exposures of PIV by their names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from taskzoo.datamodules.flow.batch import FlowItem, Named
from taskzoo.errors import DataError, Report
from taskzoo.io.files import as_unpacked

NUMBER = re.compile(r"[0-9]+")
#: Each splits a stem around the mark of its exposure. A bare letter before the number is a camera's or a scene's.
_MARKED = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(.*\d(?:\D*[\W_])?[flr]?)(?<!cam.)(?<!camera.)([ab])((?:[\W_]\D*)?)",  # 007_a, 007A, 007.LA
        r"(.*(?:frame|pulse|exposure|image|img)[\W_]?)([ab])(?![a-z])(.*)",  # frameA_007, 007_frameA
        r"(.*\d\D+)(\d+)(\D*)",  # 007_1, 007_img1
        r"(.*(?:frame|pulse|exposure|image|img))(\d)([_ -]\D*\d.*)",  # img1_007
    )
]
_EXPOSURES = (["a", "b"], ["0", "1"], ["1", "2"])


def folder_of(file: Path) -> Path:
    """The frames of one folder may lie in several shards."""
    return Path(as_unpacked(file)).parent


def pair_double_frames(frames: Sequence[Named], report: Report) -> tuple[list[FlowItem], list[Named]]:
    """Return the pairs of the frames whose names mark them as a first and a second exposure, and the other frames."""
    items = []
    for pattern in _MARKED:
        groups: dict[object, dict[str, dict[object, Named]]] = defaultdict(lambda: defaultdict(dict))
        for frame in frames:
            if match := pattern.fullmatch(frame[1].stem):
                before, mark, after = match.groups()
                naming = folder_of(frame[1]), frame[1].suffix.lower(), NUMBER.sub("#", f"{before}/{after}")
                groups[naming][mark.lower().lstrip("0") or "0"][before, after] = frame
        doubles = [group for group in groups.values() if sorted(group) in _EXPOSURES]
        for group in doubles:
            pairs = list(_partners(group[min(group)], group[max(group)], report))
            items += [FlowItem(name, pairs[0][0][0], (a, b), "frames") for (name, a), (_, b) in pairs]
        taken = {frame for group in doubles for marked in group.values() for frame in marked.values()}
        frames = [frame for frame in frames if frame not in taken]
    return items, list(frames)


def _partners(
    firsts: dict[object, Named], seconds: dict[object, Named], report: Report
) -> Iterator[tuple[Named, Named]]:
    # Some cameras count on from one exposure to the next: 0001_A, 0002_B, 0003_A.
    in_order = list(zip(firsts.values(), seconds.values(), strict=False))
    steps = {_last_number(b) - _last_number(a) for (_, a), (_, b) in in_order}
    if firsts.keys().isdisjoint(seconds) and len(firsts) == len(seconds) and len(steps) == 1:
        yield from in_order
        return
    for key, frame in (firsts | seconds).items():
        if key in firsts and key in seconds:
            yield firsts[key], frame
        else:
            report(_without_partner(frame[1]))


def _last_number(file: Path) -> int:
    return int(["0", *NUMBER.findall(file.stem)][-1])


def _without_partner(file: Path) -> DataError:
    return DataError(f"{file} has no partner frame, whose name would mark the other exposure. Restore it.")


def pair_by_letter(frames: Sequence[Named], report: Report) -> list[FlowItem]:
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
        report(_without_partner(file))
    return items


def _with_b_for_a(file: Path) -> Iterator[Path]:
    """Yield `file` with one a of its stem or folder turned into a b, the last first."""
    text = str(file)
    for at in reversed(range(len(str(file.parent)) - len(file.parent.name), len(text) - len(file.suffix))):
        if text[at] in "aA":
            yield Path(text[:at] + ("b" if text[at] == "a" else "B") + text[at + 1 :])
