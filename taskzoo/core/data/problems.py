"""Lists the problems of a data set so that one cause is said once, however many files have it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice

from taskzoo.io.kinds import some

#: Up to this many problems of one cause are each said in full.
FEW = 3
#: A message begins with its place, and then a colon. Some go straight on after the file's name.
_PLACE = re.compile(r".*?(?=: )|.*?\.\w+(?= )", re.DOTALL)
_PLAIN_WORD = re.compile(r"(?<!\S)([A-Za-z]+)[.,]?(?!\S)")


def place_of(problem: str) -> str:
    match = _PLACE.match(problem)
    return match[0] if match else problem


def cause_of(problem: str) -> tuple[str, ...]:
    """Return the words of a message without its place, numbers, paths and quoted values."""
    return tuple(_PLAIN_WORD.findall(problem.removeprefix(place_of(problem)))) or (problem,)


def by_cause(problems: Iterable[str]) -> list[list[str]]:
    groups = defaultdict(list)
    for problem in problems:
        groups[cause_of(problem)].append(problem)
    return list(groups.values())


def summarise(problems: Sequence[str], most: int | None = None) -> list[str]:
    """Return indented entries for up to `most` causes, and count what is left."""
    groups = by_cause(problems)
    entries = [f"  {entry}" for group in islice(groups, most) for entry in _entries(group)]
    if most is not None and len(groups) > most:
        entries.append(f"  ... and {sum(map(len, groups[most:])):,} more; `check` lists them all.")
    return entries


def _entries(group: list[str]) -> list[str]:
    if len(group) <= FEW:
        return group
    places = list(map(place_of, group))
    shared = re.sub(r"[^/\\,]*$", "", os.path.commonprefix(places))
    others = [place.removeprefix(shared).strip() for place in places[1:]]
    return [group[0], f"  Likewise {len(others):,} more: {some(others, separator='; ')}."]
