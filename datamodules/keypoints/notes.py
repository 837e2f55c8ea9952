"""Gathers what reading the labels guessed and passed over, so that each kind gets one line with its count."""

import logging
from collections import defaultdict

from taskzoo.io.kinds import some

log = logging.getLogger(__name__)


def printable(name: str) -> str:
    """Return a user's name as it can stand in one line of a report."""
    return name if name.isprintable() else ascii(name)


class Notes:
    """Each `sentence` is a template with {count} and {some}, which stand for the places that were noted with it."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, str], dict[str, None]] = defaultdict(dict)
        self._said: set[str] = set()

    def guess(self, sentence: str, *places: str) -> None:
        """Note places where the labels left something open, and it was decided for them."""
        self._places[logging.INFO, sentence].update(dict.fromkeys(places))

    def warn(self, sentence: str, *places: str) -> None:
        """Note places that were passed over, or that may spoil the scores."""
        self._places[logging.WARNING, sentence].update(dict.fromkeys(places))

    def say(self) -> None:
        """Log what has been noted since the last call."""
        for (level, sentence), places in self._places.items():
            line = sentence.format(count=f"{len(places):,}", some=some(list(map(printable, places))))
            if places and line not in self._said:  # `check` may read the labels twice
                self._said.add(line)
                log.log(level, "%s", line)
        self._places.clear()
